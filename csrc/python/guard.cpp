// Guard: a snapshot of some Python objects, compared with them again without running Python code.
#include <cstring>

#include "executor/watch.h"
#include "module.h"

namespace torchplan {
namespace {

// torch's stable C functions on a tensor, which take the address of its implementation's address.
struct TensorQueries {
  template <class Result>
  using Query = std::int32_t (*)(void* const* tensor, Result*);
  Query<void*> data;
  Query<Index> dim;
  Query<Index*> sizes, strides;
  Query<std::int32_t> dtype;
} queries;

// Takes over the result of a call that may have raised.
nb::object checked(PyObject* result) {
  return result ? nb::steal(result) : throw nb::python_error();
}

// The entries of a dictionary under some keys, or all of them in order.
class Entries {
 public:
  Entries(nb::dict now, std::optional<std::vector<nb::object>> keys) : whole_(!keys) {
    if (whole_) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(now.ptr(), &at, &key, &value);) {
        entries_.emplace_back(nb::borrow(key), nb::borrow(value));
      }
    } else {
      for (const nb::object& key : *keys) {
        entries_.emplace_back(key, nb::borrow(PyDict_GetItem(now.ptr(), key.ptr())));
      }
    }
  }

  bool are_those_of(PyObject* dictionary) const {
#if PY_VERSION_HEX < 0x030C0000  // which number every state of every dictionary
    const std::uint64_t version = reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
    if (version != version_ && match(dictionary)) version_ = version;
    return version == version_;
#else
    return match(dictionary);
#endif
  }

  int traverse(visitproc visit, void* arg) const {
    for (const auto& entry : entries_) Py_VISIT(entry.second.ptr());
    return 0;
  }

 private:
  bool match(PyObject* dictionary) const {
    if (whole_ && PyDict_GET_SIZE(dictionary) != Py_ssize_t(entries_.size())) return false;
    Py_ssize_t at = 0;
    for (const auto& [key, value] : entries_) {
      PyObject *its_key = key.ptr(), *its_value;
      if (whole_) {
        PyDict_Next(dictionary, &at, &its_key, &its_value);
      } else {
        its_value = PyDict_GetItem(dictionary, key.ptr());
      }
      if (its_key != key.ptr() || its_value != value.ptr()) return false;
    }
    return true;
  }

  bool whole_;
  mutable std::uint64_t version_ = 0;
  std::vector<std::pair<nb::object, nb::object>> entries_;  // a null value for an absent key
};

// All that can change about a tensor, apart from its values.
struct TensorState {
  static constexpr Index kMostAxes = 8;
  void *implementation, *data;
  Index version, dtype, dim, sizes[kMostAxes], strides[kMostAxes];

  TensorState(PyObject* tensor, bool versioned) {
    static PyObject *const kImplementation = PyUnicode_InternFromString("_cdata"),
                           *const kVersion = PyUnicode_InternFromString("_version");
    std::memset(static_cast<void*>(this), 0, sizeof *this);
    implementation = PyLong_AsVoidPtr(checked(PyObject_GetAttr(tensor, kImplementation)).ptr());
    if (versioned) {  // it may have become an inference tensor, which has none
      const nb::object count = nb::steal(PyObject_GetAttr(tensor, kVersion));
      version = count ? PyLong_AsLongLong(count.ptr()) : (PyErr_Clear(), -1);
    }
    Index *its_sizes, *its_strides;
    std::int32_t its_dtype;
    void* const* handle = &implementation;
    if (queries.data(handle, &data) || queries.dtype(handle, &its_dtype) ||
        queries.dim(handle, &dim) || queries.sizes(handle, &its_sizes) ||
        queries.strides(handle, &its_strides)) {
      return;
    }
    dtype = its_dtype;
    std::copy_n(its_sizes, std::min(dim, kMostAxes), sizes);
    std::copy_n(its_strides, std::min(dim, kMostAxes), strides);
  }

  bool operator==(const TensorState& other) const {
    return dim <= kMostAxes && !std::memcmp(this, &other, sizeof other);
  }
};

// None stands for a subject that is given with each check, or for its `__dict__` where a
// dictionary is due. So a module can own a guard on itself, and still be freed at once.
class Guard {
 public:
  void entries(nb::object dictionary, nb::dict now, std::optional<std::vector<nb::object>> keys) {
    dictionaries_.push_back({dictionary, Entries(now, std::move(keys))});
  }

  // That an object keeps its class, and that nothing is set on the class or on a base of it.
  void kind(nb::object object, nb::type_object now) {
    nb::hasattr(now, "__call__");  // a look-up gives a class its version
    kinds_.push_back({object, now, reinterpret_cast<PyTypeObject*>(now.ptr())->tp_version_tag});
  }

  void tensor(nb::object tensor, bool versioned) {
    tensors_.push_back({tensor, versioned, TensorState(tensor.ptr(), versioned)});
  }

  // That a function goes on giving what it gives now. It is for those that are not written in
  // Python.
  void call(nb::object function, nb::tuple arguments) {
    calls_.push_back({function, arguments, function(*arguments)});
  }

  // Its tensor must be in the guard too.
  void watch(const Watch& watch) { values_.add(watch); }

  bool holds(nb::handle subject, int threads) const {
    // A pass has pushed all this out of the caches, and one miss at a time would take far longer.
    for (const Tensor& it : tensors_) {
      __builtin_prefetch(it.object.ptr());
      for (int line = 0; line < 3; ++line) {
        __builtin_prefetch(static_cast<const char*>(it.state.implementation) + 64 * line);
      }
    }
    for (const Dictionary& it : dictionaries_) __builtin_prefetch(it.object.ptr());
    for (const Kind& it : kinds_) __builtin_prefetch(it.object.ptr());
    for (const Kind& it : kinds_) {
      const PyTypeObject* now = Py_TYPE(it.object.is_none() ? subject.ptr() : it.object.ptr());
      if (now != reinterpret_cast<PyTypeObject*>(it.kind.ptr())) return false;
      if (now->tp_version_tag != it.version || !it.version) return false;
    }
    for (const Dictionary& it : dictionaries_) {
      nb::object own;
      if (it.object.is_none()) own = checked(PyObject_GenericGetDict(subject.ptr(), nullptr));
      if (!it.entries.are_those_of(own ? own.ptr() : it.object.ptr())) return false;
    }
    for (const Tensor& it : tensors_) {
      if (!(TensorState(it.object.ptr(), it.versioned) == it.state)) return false;
    }
    for (const auto& [function, arguments, result] : calls_) {
      const nb::object now = checked(PyObject_Call(function.ptr(), arguments.ptr(), nullptr));
      if (!now.is(result) && !now.equal(result)) return false;
    }
    if (values_.empty()) return true;
    const nb::gil_scoped_release unlocked;
    return values_.unchanged(team(threads));
  }

  // For the cycle collector: a hook on a weight, say, can lead back to the guard's owner.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Guard& guard = *nb::inst_ptr<Guard>(self);
    for (const Kind& it : guard.kinds_) {
      Py_VISIT(it.object.ptr());
      Py_VISIT(it.kind.ptr());
    }
    for (const Tensor& it : guard.tensors_) Py_VISIT(it.object.ptr());
    for (const Call& it : guard.calls_) Py_VISIT(it.arguments.ptr());
    for (const Dictionary& it : guard.dictionaries_) {
      Py_VISIT(it.object.ptr());
      if (const int stop = it.entries.traverse(visit, arg)) return stop;
    }
    return 0;
  }

 private:
  struct Kind {
    nb::object object, kind;
    unsigned version;
  };
  struct Dictionary {
    nb::object object;
    Entries entries;
  };
  struct Tensor {
    nb::object object;
    bool versioned;
    TensorState state;
  };

  struct Call {
    nb::object function, arguments, result;
  };

  std::vector<Kind> kinds_;
  std::vector<Call> calls_;
  std::vector<Dictionary> dictionaries_;
  std::vector<Tensor> tensors_;
  Watch values_;
};

}  // namespace

void bind_guards(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Guard::traverse)}, {}};
  nb::class_<Watch>(module, "Watch")
      .def("__init__",
           [](Watch* self, const KernelSet& kernels, Address data, Index width, Address offsets,
              Index count) {
             new (self)
                 Watch(kernels, floats(data), width, reinterpret_cast<Index*>(offsets), count);
           })
      .def("unchanged", [](const Watch& self) { return self.unchanged({nullptr, 1}); });
  module.def("is_sampled", is_sampled);
  module.def(
      "sampled_elements",
      [](Address data, Index width, std::vector<Index> sizes, std::vector<Index> strides,
         Index groups) { return sampled_elements({present(data), width, sizes, strides, groups}); },
      nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Guard>(module, "Guard", nb::type_slots(slots))
      .def(nb::init<>())
      .def("entries", &Guard::entries, maybe, arg, maybe)
      .def("kind", &Guard::kind, maybe, arg)
      .def("tensor", &Guard::tensor)
      .def("call", &Guard::call)
      .def("watch", &Guard::watch)
      .def("holds", &Guard::holds, nb::arg("subject").none() = nb::none(), nb::arg("threads") = 1);
  module.def("borrow_tensor_queries", [](std::array<Address, 5> functions) {
    static_assert(sizeof functions == sizeof queries);
    std::memcpy(&queries, functions.data(), sizeof queries);
  });
}

}  // namespace torchplan
