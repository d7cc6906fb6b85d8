// A call's signature, which holds all that Python may decide by, and the cache from signatures to plans.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "gpu.h"

namespace gems {

// What Python tells the module once, before any call.
struct Settings {
  uint64_t unusual_keys = ~uint64_t{0};
  size_t max_plans = 0;
  std::vector<std::pair<py::object, Py_ssize_t>> hook_tripwires;
  py::object launches_are_hooked, draw_type, not_plain;
};
inline Settings& settings = *new Settings;  // Never destroyed, as Python has gone by then.

inline bool is_plain(c10::DispatchKeySet keys) { return !(keys.raw_repr() & settings.unusual_keys); }

// The saved-tensor hooks count by their code, since each checkpoint makes new closures.
inline PyObject* current_hooks() {
  const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
  if (state.stack.empty() || state.is_tracing) return Py_None;
  PyObject* unpack = state.stack.top().second.ptr(getPyInterpreter());
  if (PyMethod_Check(unpack)) {
    unpack =
        PyFunction_Check(PyMethod_GET_FUNCTION(unpack)) ? PyMethod_GET_FUNCTION(unpack) : PyMethod_GET_SELF(unpack);
  }
  return PyFunction_Check(unpack) ? PyFunction_GET_CODE(unpack) : reinterpret_cast<PyObject*>(Py_TYPE(unpack));
}

using Signature = c10::SmallVector<int64_t, 48>;

struct Call {
  enum Kind : int64_t { kNone, kTensor, kBool, kInt, kFloat, kText, kSequence, kDtype, kGenerator, kDraw };

  Signature signature;
  c10::SmallVector<at::Tensor, 16> slots;  // undefined where an argument is no tensor
  std::optional<at::Generator> generator;
  c10::Device device = at::kCPU;
  void* stream = nullptr;
  Draw draw;

  explicit Call(int64_t owner) : signature{owner} {}

  void add(Kind kind, int64_t value = 0) {
    signature.append({kind, value});
    slots.emplace_back();
  }

  void add(double value) { add(kFloat, std::bit_cast<int64_t>(value)); }

  void add(bool value) { add(kBool, value); }

  template <class Value>
  void add(const std::optional<Value>& value) {
    value ? add(*value) : add(kNone);
  }

  void add(const at::Tensor& tensor) {
    signature.push_back(tensor.defined() ? kTensor : kNone);
    slots.push_back(tensor);
  }

  void add(const at::Generator& given) {
    generator = given;
    add(kGenerator, std::hash<c10::Device>()(given.device()));
    signature.push_back(torch::autograd::get_current_graph_task_id() != -1);
  }

  // False for what no signature can hold.
  bool add_boxed(const c10::IValue& value) {
    if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isDouble()) {
      add(value.toDouble());
    } else if (value.isBool() || value.isInt()) {
      value.isBool() ? add(value.toBool()) : add(kInt, value.toInt());
    } else if (value.isBoolList()) {
      add(kSequence, value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) signature.push_back(item.toBool());
    } else {
      add(kNone);
      return value.isNone();
    }
    return true;
  }

  // The twin of `backend_settings` in ../../private/torch_private.py. Autocast shows in the excluded keys.
  void add_backend_settings() {
    at::Context& context = at::globalContext();
    signature.append({context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                      context.userEnabledCuDNNSDP(), context.allowFP16BF16ReductionMathSDP(),
                      context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
                      static_cast<int64_t>(c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr())});
    for (const auto backend : context.sDPPriorityOrder()) signature.push_back(static_cast<int64_t>(backend));
  }

  // Completes the signature. False if a tensor is more than strided memory.
  bool add_tensors_and_thread() {
    using torch::autograd::can_mutate_inplace;
    const bool grad_mode = c10::GradMode::is_enabled();
    bool is_first = true;
    for (const at::Tensor& tensor : slots) {
      if (!tensor.defined()) continue;
      if (!is_plain(tensor.key_set())) return false;
      if (std::exchange(is_first, false)) device = tensor.device();
      const bool needs_grad = grad_mode && tensor.requires_grad();
      signature.append({static_cast<int64_t>(std::hash<c10::Device>()(tensor.device())),
                        static_cast<int64_t>(tensor.scalar_type()), tensor.dim(),
                        static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16), needs_grad,
                        tensor.is_inference(), static_cast<int64_t>(can_mutate_inplace(tensor, needs_grad))});
      signature.append(tensor.sizes().begin(), tensor.sizes().end());
      signature.append(tensor.strides().begin(), tensor.strides().end());
    }
    if (device.is_cuda()) stream = gpu::current_stream(device);
    signature.append({grad_mode, c10::InferenceMode::is_enabled(), reinterpret_cast<intptr_t>(current_hooks()),
                      is_plain(c10::impl::tls_local_dispatch_key_set().included_),
                      torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr,
                      device.is_cuda() && gpu::is_capturing(device, stream)});
    return !is_first;
  }
};

// The oldest plan goes first. Whoever still needs one, such as a pending backward, shares in its ownership.
class Cache {
 public:
  SharedPlan find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    const auto found = plans_.find(signature);
    return found == plans_.end() ? nullptr : found->second;
  }

  void add(Signature signature, SharedPlan plan) {
    SharedPlan evicted;  // Freeing a plan runs Python, so it happens after the lock's release.
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = plans_.try_emplace(std::move(signature), std::move(plan));
    if (is_new) order_.push_back(&entry->first);
    if (order_.size() > settings.max_plans) {
      evicted = std::move(plans_.extract(*order_.front()).mapped());
      order_.pop_front();
    }
  }

  void clear() {
    Map evicted;
    const std::lock_guard lock(mutex_);
    evicted.swap(plans_);
    order_.clear();
  }

  // Around a fork, so that the child never inherits the lock while another thread holds it.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  size_t size() {
    const std::lock_guard lock(mutex_);
    return plans_.size();
  }

 private:
  struct Hash {
    size_t operator()(const Signature& signature) const {
      uint64_t hash = 0;
      for (const int64_t word : signature) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
      return hash;
    }
  };
  using Map = std::unordered_map<Signature, SharedPlan, Hash>;

  std::mutex mutex_;
  Map plans_;
  std::deque<const Signature*> order_;
};
inline Cache& cache = *new Cache;

// Asks Python to decide, and keeps the verdict under the first `scalars` words if it fits any tensor.
template <class Ask>
SharedPlan decide(const Call& call, const Ask& ask, size_t scalars = 0) {
  const py::gil_scoped_acquire gil;
  const auto plan = std::make_shared<const Plan>(ask(), current_hooks());
  const auto words = call.signature.begin();
  if (plan->is_lasting) cache.add(plan->fits_any_tensor ? Signature(words, words + scalars) : call.signature, plan);
  return plan;
}

}  // namespace gems
