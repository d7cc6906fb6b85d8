// A plan as the replayer holds it, read once from the Python objects of ../../plan.py and ../loaded_plan.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <cstring>
#include <variant>
#include <vector>

namespace gems {

// `object.name`, without making the name anew each time.
#define GEMS_FIELD(object, name)                                          \
  (object).attr([] {                                                      \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                      \
  }())

// A reference that any thread may drop, with or without the GIL.
class Held {
 public:
  explicit Held(py::handle object) : object_(object.inc_ref().ptr(), getPyInterpreter()) {}
  py::handle get() const { return object_.ptr(getPyInterpreter()); }

 private:
  c10::SafePyObject object_;
};

struct Draw {
  uint64_t seed = 0, offset = 0, offset_address = 0;

  py::tuple to_python() const { return py::make_tuple(seed, offset, offset_address); }
};

struct Buffer {
  std::vector<int64_t> shape, strides;
  at::ScalarType dtype;
};

struct Launch {
  void* function;
  std::pair<uint64_t, uint64_t> grid;  // Whatever can be allocated needs only 32 bits.
  unsigned threads, shared_bytes;
  std::vector<uint64_t> words;
  std::vector<std::pair<size_t, int>> patches;

  explicit Launch(py::handle call)
      : function(reinterpret_cast<void*>(GEMS_FIELD(call, function).cast<uintptr_t>())),
        grid(GEMS_FIELD(call, grid).cast<decltype(grid)>()),
        threads(GEMS_FIELD(call, threads).cast<unsigned>()),
        shared_bytes(GEMS_FIELD(call, shared_bytes).cast<unsigned>()),
        patches(GEMS_FIELD(call, patches).cast<decltype(patches)>()) {
    const auto bytes = GEMS_FIELD(call, words).cast<std::string_view>();
    words.resize(bytes.size() / sizeof(uint64_t));
    std::memcpy(words.data(), bytes.data(), bytes.size());
  }
};

constexpr int kAbsent = -1, kOffset = -2, kSeed = -3;  // The last two are `Drawn`'s slots.

inline int slot_of(py::handle spec) { return spec.is_none() ? kAbsent : GEMS_FIELD(spec, slot).cast<int>(); }

inline std::vector<int> slots_of(py::handle specs) {
  std::vector<int> slots;
  for (py::handle spec : specs) slots.push_back(slot_of(spec));
  return slots;
}

struct AtenCall {
  struct View {
    size_t argument;
    int slot;
    std::vector<int64_t> shape, strides;
  };

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  // None where a view goes
  std::vector<View> views;

  explicit AtenCall(py::handle call)
      : op(c10::Dispatcher::singleton().findSchemaOrThrow(
            ("aten::" + GEMS_FIELD(call, name).cast<std::string>()).c_str(),
            GEMS_FIELD(call, overload).cast<std::string>().c_str())) {
    const py::dict given = GEMS_FIELD(call, arguments);
    for (const c10::Argument& declared : op.schema().arguments()) {
      const py::handle value = PyDict_GetItemString(given.ptr(), declared.name().c_str());
      if (!value) {
        arguments.push_back(declared.default_value().value());
      } else if (PyFloat_Check(value.ptr())) {
        arguments.emplace_back(value.cast<double>());
      } else if (PyList_Check(value.ptr())) {
        arguments.emplace_back(value.cast<std::vector<int64_t>>());
      } else {
        views.push_back({arguments.size(), slot_of(value), GEMS_FIELD(value, shape).cast<std::vector<int64_t>>(),
                         GEMS_FIELD(value, strides).cast<std::vector<int64_t>>()});
        arguments.emplace_back();
      }
    }
  }
};

struct StartedInPython {};

using Step = std::variant<Launch, AtenCall, StartedInPython>;

inline Step step_of(py::handle launch) {
  if (py::hasattr(launch, "overload")) return AtenCall(launch);
  const py::object call = GEMS_FIELD(launch, driver_call);
  return call.is_none() ? Step(StartedInPython()) : Step(Launch(call));
}

// Signatures start with one of these, which says whose they are. None is ever used again.
inline int64_t new_id() {
  static std::atomic<int64_t> next{0};
  return next++;
}

struct Plan {
  Held verdict;  // It owns the kernels and the counters.
  Held hooks;    // The signature holds its address, which nothing else may take meanwhile.
  const int64_t id = new_id();
  std::vector<std::pair<int64_t*, int64_t>> tallies;

  bool is_declined, is_lasting = true, fits_any_tensor = false;
  int handback = 0;  // of a declined call

  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  size_t early_steps = 0;
  bool is_observed = false, makes_first_slot = false, has_derivative = false, has_condition = false;
  uint64_t advance = 0;
  int written = kAbsent;
  std::vector<int> results, inputs, outputs, saved, draw_from;
  std::vector<std::pair<size_t, int64_t>> numbers;  // the results that are, by their position

  Plan(py::handle source, py::handle hooks)
      : verdict(source), hooks(hooks), is_declined(PyExceptionInstance_Check(source.ptr())) {
    const py::object plan = is_declined ? py::reinterpret_borrow<py::object>(source) : GEMS_FIELD(source, plan);
    for (py::handle tally : GEMS_FIELD(plan, tallies)) {
      const auto [counter, amount] = tally.cast<std::pair<py::object, int64_t>>();
      tallies.emplace_back(reinterpret_cast<int64_t*>(GEMS_FIELD(counter, address).cast<uintptr_t>()), amount);
    }
    is_lasting = GEMS_FIELD(plan, is_lasting).cast<bool>();
    fits_any_tensor = GEMS_FIELD(plan, fits_any_tensor).cast<bool>();
    if (is_declined) {
      handback = GEMS_FIELD(plan, handback).cast<int>();
      return;
    }
    for (py::handle buffer : GEMS_FIELD(plan, buffers)) {
      buffers.push_back({GEMS_FIELD(buffer, shape).cast<std::vector<int64_t>>(),
                         GEMS_FIELD(buffer, strides).cast<std::vector<int64_t>>(),
                         GEMS_FIELD(buffer, dtype).cast<at::ScalarType>()});
    }
    for (py::handle launch : GEMS_FIELD(source, launches)) steps.push_back(step_of(launch));
    early_steps = steps.size() - GEMS_FIELD(plan, late_launches).cast<size_t>();
    for (py::handle result : GEMS_FIELD(plan, results)) {
      const bool is_number = PyLong_Check(result.ptr());
      if (is_number) numbers.emplace_back(results.size(), result.cast<int64_t>());
      results.push_back(is_number ? kAbsent : slot_of(result));
    }
    advance = GEMS_FIELD(plan, advance).cast<uint64_t>();
    written = slot_of(GEMS_FIELD(plan, written));
    is_observed = !GEMS_FIELD(plan, observer).is_none();
    makes_first_slot = !GEMS_FIELD(plan, first_slot).is_none();
    has_condition = !GEMS_FIELD(plan, condition).is_none();
    draw_from = slots_of(GEMS_FIELD(plan, draw_from));
    if (const py::object derivative = GEMS_FIELD(plan, derivative); !derivative.is_none()) {
      has_derivative = true;
      inputs = slots_of(GEMS_FIELD(derivative, inputs));
      outputs = slots_of(GEMS_FIELD(derivative, outputs));
      saved = slots_of(GEMS_FIELD(derivative, saved));
    }
  }

  void tally() const {
    for (const auto& [counter, amount] : tallies) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
  }
};

using SharedPlan = std::shared_ptr<const Plan>;

}  // namespace gems
