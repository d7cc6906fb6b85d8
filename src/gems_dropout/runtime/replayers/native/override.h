// Sits in the dispatcher over one of the Python overrides of ../../../backend/override.py, and answers in its place.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <unordered_set>

#include "replay.h"

namespace gems {

// How a declined call goes on, as `Handback` numbers it in Python.
enum Handback { kStock, kStockThroughout, kPython };

class Callers {
 public:
  // Made once for each thread, so that noting it costs later calls nothing.
  struct Thread {
    bool wants_stock = false;

    Thread() {
      const std::lock_guard lock(mutex_);
      idents_.insert(PyThread_get_thread_ident());
    }
  };

  static Thread& current() {
    thread_local Thread thread;
    return thread;
  }

  static std::unordered_set<unsigned long> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(idents_, {});
  }

 private:
  static inline std::mutex mutex_;
  static inline std::unordered_set<unsigned long> idents_;
};

// PyTorch's handle on a kernel offers only a boxed call, which would add several percent to each call that passes on.
// An explicit instantiation may name the private member that holds the kernel.
c10::KernelFunction kernel_of(const c10::SafeKernelFunction& handle);
template <auto kMember>
struct KernelOf {
  friend c10::KernelFunction kernel_of(const c10::SafeKernelFunction& handle) { return handle.*kMember; }
};
template struct KernelOf<&c10::SafeKernelFunction::kernel_>;

// Never destroyed, so that a thread may still be on its way in when the kernel is unregistered.
class Override {
 public:
  std::atomic<bool> is_on{false}, is_recorded{false};
  std::atomic<int64_t> min_elements{0};
  static inline std::atomic<bool> is_retired{false};

  // Must be made before anything of ours is registered for the op.
  Override(const std::string& name, const std::vector<std::string>& keys, py::handle decider, py::handle record,
           uintptr_t not_plain_calls)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")),
        decider_(decider),
        record_(record),
        not_plain_calls_(reinterpret_cast<int64_t*>(not_plain_calls)) {
    for (const auto& key : keys) places_.emplace_back(c10::parseDispatchKey(key));
    for (auto& place : places_) {
      if (op_.hasComputedKernelForDispatchKey(place.key)) place.stock = topmost_kernel(place);
    }
  }

  // Registers over the Python override, which keeps the rare calls that need it.
  void cover() {
    struct Quiet : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } quiet;
    const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&quiet);
    library_.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    for (auto& place : places_) {
      place.python = topmost_kernel(place);
      library_->impl(op_.operator_name().name.c_str(), torch::dispatch(place.key, kernel_for_schema(place)));
    }
  }

  void uncover() { library_.reset(); }

 private:
  struct Place {
    c10::DispatchKey key;
    std::optional<c10::KernelFunction> stock;
    c10::KernelFunction python;  // Read and written under the GIL.

    explicit Place(c10::DispatchKey key) : key(key) {}
  };

  c10::KernelFunction topmost_kernel(const Place& place) const {
    return kernel_of(op_.getComputedKernelForDispatchKey(place.key));
  }

  torch::CppFunction kernel_for_schema(const Place& place) {
    using at::Tensor;
    using Pair = std::tuple<Tensor, Tensor>;
    std::string types = op_.schema().is_mutable() ? "!" : "";
    for (const auto& argument : op_.schema().arguments()) types += argument.type()->str() + " ";
    if (types == "Tensor float bool ") return kernel<Tensor, const Tensor&, double, bool>(place);
    if (types == "!Tensor float bool ") return kernel<Tensor&, Tensor&, double, bool>(place);
    if (types == "Tensor float bool? ") return kernel<Pair, const Tensor&, double, std::optional<bool>>(place);
    if (types == "Tensor Tensor float ") return kernel<Tensor, const Tensor&, const Tensor&, double>(place);
    if (types == "Tensor float Generator? ") {
      return kernel<Pair, const Tensor&, double, std::optional<at::Generator>>(place);
    }
    return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(*this, place));
  }

  // `describe(call)` adds the arguments, `give(plan, call)` makes the results, and `pass_on(kernel)` calls another.
  template <class Describe, class Give, class PassOn>
  decltype(auto) answer(const Place& place, c10::DispatchKeySet keys, const Describe& describe,
                        c10::function_ref<py::tuple()> arguments, const Give& give, const PassOn& pass_on) {
    bool& wants_stock = Callers::current().wants_stock;
    Handback handback = wants_stock || !is_on ? kStock : kPython;
    if (handback == kPython && !is_retired) {
      Call call(id_);
      const auto plan = describe(call) ? plan_for(call, keys, arguments) : nullptr;
      if (plan && !plan->is_declined && applies(*plan)) return give(serve(plan, call), call);
      handback = plan ? static_cast<Handback>(plan->handback) : handback_of_special_call();
      if (plan && plan->is_declined && handback != kPython && place.stock) plan->tally();  // Python counts the rest.
    }
    if (handback == kPython || !place.stock)
      return pass_on((py::gil_scoped_acquire(), c10::KernelFunction(place.python)));
    const auto restore = c10::make_scope_exit([&, before = wants_stock] { wants_stock = before; });
    wants_stock |= handback == kStockThroughout;
    return pass_on(*place.stock);
  }

  template <class Result, class... Arguments>
  torch::CppFunction kernel(const Place& place) {
    return torch::CppFunction([this, &place](c10::DispatchKeySet keys, Arguments... arguments) -> Result {
      return answer(
          place, keys, [&](Call& call) { return (call.add(arguments), ..., true); },
          [&] { return py::make_tuple(arguments...); },
          [&](const Plan& plan, Call& call) -> Result { return results<Result>(plan, call, arguments...); },
          [&](const c10::KernelFunction& next) -> Result {
            return next.template call<Result, Arguments...>(op_, keys, arguments...);
          });
    });
  }

  // For any other schema. Attention's calls are long enough not to notice the boxing.
  struct BoxedKernel : c10::OperatorKernel {
    Override& owner;
    const Place& place;

    BoxedKernel(Override& owner, const Place& place) : owner(owner), place(place) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
      const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
      owner.answer(
          place, keys,
          [&](Call& call) {
            call.add_backend_settings();
            return std::all_of(arguments.begin(), arguments.end(), [&](auto& each) { return call.add_boxed(each); });
          },
          [&] { return boxed_to_python(arguments); },
          [&](const Plan& plan, Call& call) {
            torch::jit::drop(*stack, arguments.size());
            const size_t first = stack->size();
            for (const int slot : plan.results) stack->emplace_back(tensor_in(call, slot));
            for (const auto& [at, number] : plan.numbers) (*stack)[first + at] = number;
          },
          [&](const c10::KernelFunction& next) { next.callBoxed(op, keys, stack); });
    }
  };

  // For what `Call::add_boxed` takes.
  static py::tuple boxed_to_python(c10::ArrayRef<c10::IValue> values) {
    py::list items;
    for (const c10::IValue& each : values) {
      items.append(each.isTensor()     ? py::cast(each.toTensor())
                   : each.isDouble()   ? py::cast(each.toDouble())
                   : each.isBool()     ? py::cast(each.toBool())
                   : each.isInt()      ? py::cast(each.toInt())
                   : each.isBoolList() ? py::object(boxed_to_python(each.toListRef()))
                                       : py::none());
    }
    return py::tuple(items);
  }

  static bool applies(const Plan& plan) {
    if (!plan.has_condition) return true;
    const py::gil_scoped_acquire gil;
    return plan.verdict.get().attr("applies")().cast<bool>();
  }

  template <class Result, class Input, class... Rest>
  static Result results(const Plan& plan, Call& call, Input& input, const Rest&...) {
    if constexpr (std::is_reference_v<Result>) {
      return input;
    } else if constexpr (std::is_same_v<Result, at::Tensor>) {
      return std::move(call.slots[plan.results[0]]);
    } else {
      return {std::move(call.slots[plan.results[0]]), std::move(call.slots[plan.results[1]])};
    }
  }

  // Null for a call with special tensors or under a dispatch mode.
  SharedPlan plan_for(Call& call, c10::DispatchKeySet keys, c10::function_ref<py::tuple()> arguments) {
    const size_t scalars = call.signature.size();
    const int64_t least = min_elements;
    if (is_plain(keys)) {
      if (auto plan = cache.find(call.signature)) return plan;
      call.signature.push_back(least);
      if (call.add_tensors_and_thread()) {
        if (auto plan = cache.find(call.signature)) return plan;
        return decide(call, [&] { return decider_.get()(least, *arguments()); }, scalars);
      }
    }
    return nullptr;
  }

  Handback handback_of_special_call() {
    if (min_elements) return kPython;  // which may count it as small
    __atomic_fetch_add(not_plain_calls_, 1, __ATOMIC_RELAXED);
    return kStock;
  }

  const Plan& serve(const SharedPlan& plan, Call& call) {
    run(plan, call);
    if (is_recorded && !plan->steps.empty()) {
      const py::gil_scoped_acquire gil;
      record_.get()();
    }
    return *plan;
  }

  const c10::OperatorHandle op_;
  const int64_t id_ = new_id();
  const Held decider_, record_;
  int64_t* const not_plain_calls_;
  std::vector<Place> places_;
  std::optional<torch::Library> library_;
};

}  // namespace gems
