// A plan as the replayer holds it, read once from the Python objects of ../plan.py and ../prepared.py.
#pragma once

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <cstring>
#include <vector>

namespace gems {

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
  std::pair<unsigned, unsigned> grid;
  unsigned threads, shared_bytes;
  std::vector<uint64_t> words;
  std::vector<std::pair<size_t, int>> patches;

  explicit Launch(py::handle call)
      : function(reinterpret_cast<void*>(call.attr("function").cast<uintptr_t>())),
        grid(call.attr("grid").cast<decltype(grid)>()),
        threads(call.attr("threads").cast<unsigned>()),
        shared_bytes(call.attr("shared_bytes").cast<unsigned>()),
        patches(call.attr("patches").cast<decltype(patches)>()) {
    const auto bytes = call.attr("words").cast<std::string_view>();
    words.resize(bytes.size() / sizeof(uint64_t));
    std::memcpy(words.data(), bytes.data(), bytes.size());
  }
};

constexpr int kAbsent = -1;

inline int slot_of(py::handle spec) { return spec.is_none() ? kAbsent : spec.attr("slot").cast<int>(); }

inline std::vector<int> slots_of(py::handle specs) {
  std::vector<int> slots;
  for (py::handle spec : specs) slots.push_back(slot_of(spec));
  return slots;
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
  int route = 0;  // a declined call's answer, if that is a number

  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  bool has_steps = false, starts_in_python = false, is_observed = false, has_derivative = false;
  uint64_t advance = 0;
  int written = kAbsent;
  std::vector<int> results, inputs, outputs, saved;

  Plan(py::handle source, py::handle hooks)
      : verdict(source), hooks(hooks), is_declined(py::isinstance<py::tuple>(source)) {
    const py::object plan = is_declined ? py::reinterpret_borrow<py::object>(source) : source.attr("plan");
    for (py::handle tally : plan.attr("tallies")) {
      const auto [counter, amount] = tally.cast<std::pair<py::object, int64_t>>();
      tallies.emplace_back(reinterpret_cast<int64_t*>(counter.attr("address").cast<uintptr_t>()), amount);
    }
    is_lasting = plan.attr("is_lasting").cast<bool>();
    if (is_declined) {
      if (const py::object answer = plan.attr("answer"); py::isinstance<py::int_>(answer)) route = answer.cast<int>();
      return;
    }
    for (py::handle buffer : plan.attr("buffers")) {
      buffers.push_back({buffer.attr("shape").cast<std::vector<int64_t>>(),
                         buffer.attr("strides").cast<std::vector<int64_t>>(),
                         buffer.attr("dtype").cast<at::ScalarType>()});
    }
    for (py::handle step : source.attr("steps")) {
      const py::object call = step.attr("driver_call");
      has_steps = true;
      starts_in_python |= call.is_none();
      if (!call.is_none()) launches.emplace_back(call);
    }
    results = slots_of(plan.attr("results"));
    advance = plan.attr("advance").cast<uint64_t>();
    written = slot_of(plan.attr("written"));
    is_observed = !plan.attr("observer").is_none();
    fits_any_tensor = plan.attr("fits_any_tensor").cast<bool>();
    if (const py::object derivative = plan.attr("derivative"); !derivative.is_none()) {
      has_derivative = true;
      inputs = slots_of(derivative.attr("inputs"));
      outputs = slots_of(derivative.attr("outputs"));
      saved = slots_of(derivative.attr("saved"));
    }
  }

  void tally() const {
    for (const auto& [counter, amount] : tallies) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
  }
};

using SharedPlan = std::shared_ptr<const Plan>;

}  // namespace gems
