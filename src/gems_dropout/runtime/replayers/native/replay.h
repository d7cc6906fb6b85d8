// Runs a plan: allocates, reserves counters, launches, and attaches the backward. The twin of ../python_replayer.py.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "signature.h"

namespace gems {

namespace autograd = torch::autograd;

inline void run(const SharedPlan& plan, Call& call);

inline at::Tensor tensor_in(const Call& call, int slot) {
  if (slot >= kAbsent) return slot == kAbsent ? at::Tensor() : call.slots[slot];
  const at::Tensor scalar = at::detail::empty_cpu({}, at::kLong);
  *scalar.mutable_data_ptr<int64_t>() = slot == kSeed ? call.draw.seed : call.draw.offset;
  return scalar;
}

inline autograd::variable_list results_of(const Plan& plan, const Call& call) {
  autograd::variable_list results;
  results.reserve(plan.results.size());
  for (const int slot : plan.results) results.push_back(tensor_in(call, slot));
  return results;
}

inline py::tuple to_python(c10::ArrayRef<at::Tensor> tensors) { return py::tuple(py::cast(tensors.vec())); }

inline autograd::variable_list from_python(py::handle tensors) {
  autograd::variable_list list;
  for (py::handle tensor : tensors) list.push_back(tensor.is_none() ? at::Tensor() : tensor.cast<at::Tensor>());
  return list;
}

struct Backward : autograd::Node {
  SharedPlan forward;
  Draw draw;
  std::vector<autograd::SavedVariable> saved;
  mutable at::Tensor draw_tensor;  // Compiled autograd takes only tensors as inputs.

  std::string name() const override { return "GemsDropoutBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }

  autograd::variable_list with_saved(autograd::variable_list grads) {
    const std::lock_guard lock(mutex_);
    for (const auto& variable : saved) grads.push_back(variable.unpack(getptr()));
    return grads;
  }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const auto arguments = with_saved(std::move(grads));
    Call call(forward->id);
    call.draw = draw;
    for (const at::Tensor& argument : arguments) call.add(argument);
    if (call.add_tensors_and_thread()) {
      auto plan = cache.find(call.signature);
      if (!plan) plan = decide(call, [&] { return method("decide_backward")(*to_python(arguments)); });
      if (!plan->is_declined) {
        run(plan, call);
        return results_of(*plan, call);
      }
      plan->tally();
    }
    const py::gil_scoped_acquire gil;
    return from_python(method("backward_by_formula")(draw.to_python(), to_python(arguments)));
  }

  void compiled_args(autograd::CompiledNodeArgs& args) const override {
    if (!draw_tensor.defined()) draw_tensor = at::tensor(std::bit_cast<std::array<int64_t, 3>>(draw));
    args.collect(forward->id);
    args.collect(draw_tensor);
    args.collect(saved, /*is_output=*/true);
  }

  autograd::variable_list apply_with_saved(const autograd::variable_list& grads,
                                           autograd::SwapSavedVariables& swap) override {
    swap.before(draw_tensor);
    swap.before(saved);
    const py::gil_scoped_acquire gil;
    const py::handle tracer = swap.get_py_compiler();
    auto results = from_python(method("trace_backward")(tracer, draw_tensor, to_python(with_saved(grads))));
    swap.after(draw_tensor);
    swap.after(saved);
    return results;
  }

  py::object method(const char* name) const { return forward->verdict.get().attr(name); }
};

// PyTorch holds nodes by `shared_ptr` in some releases and by `intrusive_ptr` in others.
template <class Node>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>();
  } else {
    return std::shared_ptr<Node>(new Node, [](Node* node) { deleteNode(node); });
  }
}

inline void attach_backward(const SharedPlan& plan, const Call& call) {
  const auto node = make_node<Backward>();
  node->forward = plan;
  node->draw = call.draw;
  for (const int slot : plan->inputs) {
    node->add_next_edge(slot == kAbsent ? autograd::Edge() : autograd::impl::gradient_edge(call.slots[slot]));
  }
  for (const int slot : plan->outputs) {
    if (slot == plan->written) {
      autograd::increment_version(call.slots[slot]);  // Any earlier, and a view would keep its old history.
      autograd::rebase_history(call.slots[slot], node);
    } else {
      autograd::set_history(call.slots[slot], node);
    }
  }
  for (const int slot : plan->saved) {
    const bool is_output = std::find(plan->outputs.begin(), plan->outputs.end(), slot) != plan->outputs.end();
    node->saved.emplace_back(tensor_in(call, slot), is_output);
  }
}

inline bool launches_are_hooked() {
  const auto is_tripped = [](const auto& tripwire) {
    PyObject* container = tripwire.first.ptr();
    return (PyList_Check(container) ? PyList_GET_SIZE(container) : PyDict_GET_SIZE(container)) != tripwire.second;
  };
  if (std::none_of(settings.hook_tripwires.begin(), settings.hook_tripwires.end(), is_tripped)) return false;
  const py::gil_scoped_acquire gil;
  return settings.launches_are_hooked().cast<bool>();
}

using Values = c10::SmallVector<uint64_t, 24>;  // each slot's address, then the fields of the draw

// Allocates first, so that a call that runs out of memory leaves the generator alone.
inline Values allocate_and_draw(const Plan& plan, Call& call) {
  const bool on_gpu = call.device.is_cuda();
  for (const Buffer& buffer : plan.buffers) {
    call.slots.push_back(on_gpu
                             ? gpu::empty(buffer)
                             : at::Tensor(at::detail::empty_strided_cpu(buffer.shape, buffer.strides, buffer.dtype)));
  }
  Values values;
  for (const at::Tensor& tensor : call.slots) {
    const bool is_written = static_cast<int>(values.size()) == plan.written;
    const void* address = !tensor.defined() ? nullptr
                          : is_written      ? tensor.mutable_data_ptr()
                                            : tensor.const_data_ptr();
    TORCH_CHECK(address || !tensor.defined() || !tensor.numel(), "gems_dropout: a tensor's storage has been freed");
    values.push_back(reinterpret_cast<uintptr_t>(address));
  }
  if (plan.advance && on_gpu) {
    call.draw = gpu::reserve(call.generator, call.device, plan.advance);
  } else if (plan.advance) {
    const py::gil_scoped_acquire gil;
    const py::object reserved = plan.verdict.get().attr("reserve")(call.generator);
    std::tie(call.draw.seed, call.draw.offset) = reserved.cast<std::pair<uint64_t, uint64_t>>();
  } else if (!plan.draw_from.empty()) {
    call.draw.seed = *call.slots[plan.draw_from[0]].const_data_ptr<int64_t>();
    call.draw.offset = *call.slots[plan.draw_from[1]].const_data_ptr<int64_t>();
  } else if (plan.makes_first_slot) {
    const py::gil_scoped_acquire gil;
    call.slots[0] = plan.verdict.get().attr("make_first_slot")(call.generator).cast<at::Tensor>();
    values[0] = reinterpret_cast<uintptr_t>(call.slots[0].const_data_ptr());
  }
  values.append({call.draw.seed, call.draw.offset, call.draw.offset_address});
  return values;
}

inline void call_aten(const AtenCall& aten, const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  std::vector<c10::IValue> stack = aten.arguments;
  for (const auto& view : aten.views) stack[view.argument] = call.slots[view.slot].as_strided(view.shape, view.strides);
  aten.op.callBoxed(stack);
}

inline void take_steps(const Plan& plan, size_t first, size_t stop, const Call& call, const Values& values) {
  for (size_t at = first; at < stop; ++at) {
    if (const auto* aten = std::get_if<AtenCall>(&plan.steps[at])) {
      call_aten(*aten, call);
    } else if (const auto* launch = std::get_if<Launch>(&plan.steps[at]); launch && !launches_are_hooked()) {
      gpu::start(*launch, values, call.device, call.stream);
    } else {
      const py::gil_scoped_acquire gil;
      plan.verdict.get().attr("start")(at, std::vector<uint64_t>(values.begin(), values.end()));
    }
  }
}

inline void run(const SharedPlan& plan, Call& call) {
  const bool has_work = !plan->steps.empty() || !plan->buffers.empty();
  const c10::OptionalDeviceGuard guard(has_work ? std::optional(call.device) : std::nullopt);
  const Values values = has_work ? allocate_and_draw(*plan, call) : Values();
  take_steps(*plan, 0, plan->early_steps, call, values);
  plan->tally();
  if (plan->has_derivative) {
    attach_backward(plan, call);
  } else if (plan->written != kAbsent) {
    autograd::increment_version(call.slots[plan->written]);
  }
  take_steps(*plan, plan->early_steps, plan->steps.size(), call, values);
  if (plan->is_observed) {
    const py::gil_scoped_acquire gil;
    plan->verdict.get().attr("observe")(call.draw.to_python(), to_python(call.slots));
  }
}

}  // namespace gems
