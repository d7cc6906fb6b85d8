// What Python sees of the native replayer. Python holds every decision, and nothing here knows an op.
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "override.h"
#include "saves.h"

namespace gems {

// False for what no signature can hold.
bool add_argument(Call& call, PyObject* argument) {
  int overflows = 0;
  if (THPVariable_CheckExact(argument)) {
    call.add(THPVariable_Unpack(argument));
  } else if (argument == Py_None) {
    call.add(Call::kNone);
  } else if (PyFloat_CheckExact(argument)) {
    call.add(PyFloat_AS_DOUBLE(argument));
  } else if (PyBool_Check(argument)) {
    call.add(argument == Py_True);
  } else if (PyLong_CheckExact(argument)) {
    call.add(Call::kInt, PyLong_AsLongLongAndOverflow(argument, &overflows));
  } else if (PyUnicode_CheckExact(argument) && PyUnicode_IS_ASCII(argument)) {
    const Py_UCS1* text = PyUnicode_1BYTE_DATA(argument);
    call.add(Call::kText, PyUnicode_GET_LENGTH(argument));
    call.signature.append(text, text + PyUnicode_GET_LENGTH(argument));
  } else if (PyTuple_CheckExact(argument) || PyList_CheckExact(argument)) {
    call.add(Call::kSequence, PySequence_Fast_GET_SIZE(argument));
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(argument) && !overflows; ++at) {
      PyObject* item = PySequence_Fast_GET_ITEM(argument, at);
      if (!PyLong_CheckExact(item)) return false;
      call.signature.push_back(PyLong_AsLongLongAndOverflow(item, &overflows));
    }
  } else if (THPDtype_Check(argument)) {
    call.add(Call::kDtype, reinterpret_cast<intptr_t>(argument));
  } else if (Py_TYPE(argument) == reinterpret_cast<PyTypeObject*>(THPGeneratorClass)) {
    call.add(py::handle(argument).cast<at::Generator>());
  } else {
    return false;
  }
  return !overflows;
}

// The twin of `PlannedFunction` in ../planned_function.py.
class PlannedFunction {
 public:
  PlannedFunction(std::string name, py::handle decider) : name_(std::move(name)), decider_(decider) {}

  py::object operator()(py::handle source, const py::args& arguments) const {
    HANDLE_TH_ERRORS
    Call call(id_);
    const bool is_seed = PyLong_CheckExact(source.ptr()), is_draw = py::type::handle_of(source).is(settings.draw_type);
    if (is_seed) {
      call.draw.seed = PyLong_AsUnsignedLongLongMask(source.ptr());
    } else if (is_draw) {
      std::tie(call.draw.seed, call.draw.offset, call.draw.offset_address) =
          source.cast<std::tuple<uint64_t, uint64_t, uint64_t>>();
    }
    if (is_seed || is_draw) {
      call.add(Call::kDraw);
    } else if (!add_argument(call, source.ptr())) {
      return settings.not_plain;
    }
    for (py::handle argument : arguments) {
      if (!add_argument(call, argument.ptr())) return settings.not_plain;
    }
    if (!call.add_tensors_and_thread()) return settings.not_plain;

    auto plan = cache.find(call.signature);
    if (!plan)
      plan = decide(call, [&] { return decider_.get()(is_seed || is_draw ? py::int_(0) : source, *arguments); });
    if (plan->is_declined) {
      plan->tally();
      return py::reinterpret_borrow<py::object>(plan->verdict.get());
    }
    if (!plan->buffers.empty() || !plan->steps.empty()) {
      const py::gil_scoped_release released;
      RECORD_FUNCTION(name_, c10::ArrayRef<const c10::IValue>());
      run(plan, call);
    }
    if (plan->results.size() == 1) return py::cast(tensor_in(call, plan->results[0]));
    return to_python(results_of(*plan, call));
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  const int64_t id_ = new_id();
  const std::string name_;
  const Held decider_;
};

std::pair<uint64_t, uint64_t> reserve(const at::Generator& generator, uint64_t advance) {
  HANDLE_TH_ERRORS
  const c10::Device device = generator.device();
  const c10::DeviceGuard guard(device);
  TORCH_CHECK(!gpu::is_capturing(guard.current_device(), gpu::current_stream(guard.current_device())),
              "the generator's offset is not known during graph capture");
  const Draw draw = gpu::reserve(generator, device, advance);
  return {draw.seed, draw.offset};
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace gems

PYBIND11_MODULE(gems_dropout_native, module) {
  using namespace gems;

  pthread_atfork([] { cache.lock(); }, [] { cache.unlock(); }, [] { cache.unlock(); });

  module.def("configure", [](const py::kwargs& given) {
    settings = {given["unusual_keys"].cast<uint64_t>(),
                given["max_plans"].cast<size_t>(),
                given["hook_tripwires"].cast<decltype(settings.hook_tripwires)>(),
                given["launches_are_hooked"],
                given["draw_type"],
                given["not_plain"]};
  });
  module.def("forget_plans", [] { cache.clear(); });
  module.def("plan_count", [] { return cache.size(); });
  module.def("reserve", &reserve);
  module.def("retire", [] { Override::is_retired = true; });
  module.def("take_callers", &Callers::take);
  module.def("want_stock", [](bool wanted) { Callers::current().wants_stock = wanted; });

  module.def("pack", &saves::pack);
  module.def("unpack", &saves::unpack);
  py::class_<saves::VersionCounter>(module, "VersionCounter", py::module_local())
      .def(py::init(
          [](const at::Tensor& tensor) { return saves::VersionCounter{autograd::impl::version_counter(tensor)}; }))
      .def("__call__", [](const saves::VersionCounter& self) { return self.counter.current_version(); });

  py::class_<PlannedFunction>(module, "PlannedFunction", py::module_local())
      .def(py::init<std::string, py::handle>())
      .def("call", &PlannedFunction::operator());

  py::class_<Override, std::unique_ptr<Override, py::nodelete>>(module, "Override", py::module_local())
      .def(py::init<const std::string&, const std::vector<std::string>&, py::handle, py::handle, uintptr_t>(),
           py::arg("name"), py::arg("keys"), py::arg("decider"), py::arg("record"), py::arg("not_plain_calls"))
      .def("cover", &Override::cover)
      .def("uncover", &Override::uncover)
      .def("switch_off", [](Override& self) { self.is_on = false; })
      .def("switch_on", [](Override& self, int64_t min_elements, bool is_recorded) {
        self.min_elements = min_elements;
        self.is_recorded = is_recorded;
        self.is_on = true;
      });
}
