// Sits in the dispatcher over one of the Python overrides of ../../backend/override.py, and answers in its place.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <unordered_set>

#include "replay.h"

namespace gems {

// The answers of a declined call, as `Route` numbers them in Python.
enum Route { kStock, kStockThroughout, kPython };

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

// Never destroyed, so that a thread may still be on its way in when the kernel is unregistered.
class Override {
 public:
  std::atomic<bool> is_on{false}, is_recorded{false};
  std::atomic<int64_t> min_elements{0};
  static inline std::atomic<bool> is_retired{false};

  // Must be made before anything of ours is registered for the op.
  Override(const std::string& name, const std::vector<std::string>& keys, py::handle prepare, py::handle record,
           uintptr_t not_plain_calls)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")),
        prepare_(prepare),
        record_(record),
        not_plain_calls_(reinterpret_cast<int64_t*>(not_plain_calls)) {
    TORCH_CHECK(keys.size() <= 2 && count_ < all_.size(), "gems_dropout: too many overrides");
    for (const auto& key : keys) places_.emplace_back(c10::parseDispatchKey(key));
    for (auto& place : places_) {
      if (op_.hasComputedKernelForDispatchKey(place.key)) place.stock = op_.getComputedKernelForDispatchKey(place.key);
    }
    all_[count_] = this;
    ++count_;
  }

  // Registers over the Python override, which keeps the rare calls that need it.
  void cover() {
    struct Quiet : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } quiet;
    const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&quiet);
    library_.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    for (auto& place : places_) {
      place.python = std::make_shared<c10::SafeKernelFunction>(op_.getComputedKernelForDispatchKey(place.key));
      auto function = &place == &places_[0] ? torch::CppFunction::makeFromBoxedFunction<&enter<0>>()
                                            : torch::CppFunction::makeFromBoxedFunction<&enter<1>>();
      library_->impl(op_.operator_name().name.c_str(), torch::dispatch(place.key, std::move(function)));
    }
  }

  void uncover() {
    library_.reset();
    for (auto& place : places_) place.python.reset();
  }

 private:
  struct Place {
    c10::DispatchKey key;
    std::optional<c10::SafeKernelFunction> stock;
    std::shared_ptr<c10::SafeKernelFunction> python;  // Read and written under the GIL.

    explicit Place(c10::DispatchKey key) : key(key) {}
  };

  template <size_t kPlace>
  static void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    Override* self = *std::find_if(all_.begin(), all_.end(), [&](Override* each) { return each->op_ == op; });
    const Place& place = self->places_[kPlace];
    bool& wants_stock = Callers::current().wants_stock;
    const auto route = wants_stock ? kStock : is_retired ? kPython : self->serve(keys, *stack);
    if (!route) return;
    if (*route == kPython || !place.stock) {
      const py::gil_scoped_acquire gil;
      if (const auto python = place.python) return python->callBoxed(op, keys, stack);
    }
    const auto restore = c10::make_scope_exit([&, before = wants_stock] { wants_stock = before; });
    wants_stock |= *route == kStockThroughout;
    place.stock.value().callBoxed(op, keys, stack);
  }

  // Replaces the arguments on the stack with the results, or says who has to.
  std::optional<Route> serve(c10::DispatchKeySet keys, c10::Stack& stack) {
    const bool is_idle = !is_on;
    const auto arguments = torch::jit::last(stack, op_.schema().arguments().size());
    Call call(id_);
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor()) {
        call.add(argument.toTensor());
      } else if (argument.isDouble()) {
        call.add(argument.toDouble());
      } else if (argument.isBool()) {
        call.add(Call::kBool, argument.toBool());
      } else if (argument.isGenerator()) {
        call.add(argument.toGenerator());
      } else if (argument.isNone()) {
        call.add(Call::kNone);
      } else {
        return kPython;
      }
    }
    const size_t scalars = call.signature.size();
    SharedPlan plan = is_plain(keys) ? cache.find(call.signature) : nullptr;
    if (!plan) {
      if (is_idle) return kStock;
      const int64_t least = min_elements;
      call.signature.push_back(least);
      if (!is_plain(keys) || !call.add_tensors_and_thread()) {
        __atomic_fetch_add(not_plain_calls_, 1, __ATOMIC_RELAXED);
        return kStock;
      }
      plan = cache.find(call.signature);
      if (!plan) plan = decide(call, [&] { return prepare_.get()(least, *to_python(arguments)); }, scalars);
    }
    if (plan->is_declined) {
      plan->tally();
      return static_cast<Route>(plan->route);
    }
    if (!is_idle) run(plan, call);
    torch::jit::drop(stack, arguments.size());
    for (const int slot : plan->results) stack.emplace_back(std::move(call.slots[slot]));
    if (is_recorded && plan->has_steps) {
      const py::gil_scoped_acquire gil;
      record_.get()();
    }
    return std::nullopt;
  }

  static py::tuple to_python(c10::ArrayRef<c10::IValue> arguments) {
    py::list list;
    for (const c10::IValue& argument : arguments) {
      list.append(argument.isTensor()      ? py::cast(argument.toTensor())
                  : argument.isDouble()    ? py::cast(argument.toDouble())
                  : argument.isBool()      ? py::cast(argument.toBool())
                  : argument.isGenerator() ? py::cast(argument.toGenerator())
                                           : py::none());
    }
    return py::tuple(list);
  }

  static inline std::array<Override*, 64> all_{};
  static inline size_t count_ = 0;

  const c10::OperatorHandle op_;
  const int64_t id_ = new_id();
  const Held prepare_, record_;
  int64_t* const not_plain_calls_;
  std::vector<Place> places_;
  std::optional<torch::Library> library_;
};

}  // namespace gems
