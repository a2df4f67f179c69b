// A guard's steps, and how each is run. trace/guard.py is the definition.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "calls.h"
#include "cpython.h"

// `Read` and `Check` in trace/guard.py.
enum Action : int {
  kConstant,
  kAttribute,
  kItem,
  kNamespace,
  kField,
  kLength,
  kApply,
  kAsk,
  kIs,
  kSame,
  kTypeIs,
  kIsInstance,
  kIsSlot,
  kIsNotSlot,
};

struct Step {
  Action action;
  int slot;
  PyObject* key;
  int target = 0;                // the slot that a read fills
  PyObject* expected = nullptr;  // most reads must give one known object, so that check is folded into them
  FunctionPart part = nullptr;   // a faster way to a field
  descrgetfunc get = nullptr;    // the usual way
  int other = 0;                 // the slot that this one is compared with
};

// A dict that is known beforehand, and what it must hold under a key: MISSING, more often than not.
struct Entry {
  PyObject *dict, *key, *expected;
};

// It borrows its objects from a tuple that is kept beside it, where the cycle collector can see them.
struct Guard {
  std::vector<Entry> entries;                 // half of all steps are of this kind, and need nothing from the others
  std::vector<const std::uint64_t*> changes;  // of the entries' dicts, each once
  mutable std::uint64_t entries_held_at = 0;  // what `changes_so_far` gave when they last held
  std::vector<Step> steps;
  std::vector<PyObject*> known;  // for each slot its constant or expected value, or else null
  std::vector<int> operand_slots;
  Py_ssize_t argument_count;
  PyObject *keywords, *missing;
};

// The values of one evaluation.
class Slots {
 public:
  explicit Slots(const std::vector<PyObject*>& known) : many_(known.size() > kFew ? 2 * known.size() : 0) {
    values_ = many_.empty() ? few_ : many_.data();
    first_held_ = next_held_ = std::copy(known.begin(), known.end(), values_);
  }
  Slots(const Slots&) = delete;
  ~Slots() {
    while (next_held_ != first_held_) Py_DECREF(*--next_held_);
  }

  void fill(Py_ssize_t slot, Owned value) { values_[slot] = *next_held_++ = value.release(); }
  PyObject* operator[](Py_ssize_t slot) const { return values_[slot]; }

 private:
  static constexpr std::size_t kFew = 256;  // up to this many slots need no allocation
  PyObject* few_[2 * kFew];                 // the slots, then the references to give up
  std::vector<PyObject*> many_;
  PyObject **values_, **first_held_, **next_held_;
};

inline Owned share(PyObject* object) { return Owned(Py_XNewRef(object)); }

inline bool same(PyObject* a, PyObject* b) {
  if (a == b || Py_TYPE(a) != Py_TYPE(b)) return a == b;
  if (PyFloat_CheckExact(a)) {
    const double x = PyFloat_AsDouble(a), y = PyFloat_AsDouble(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (!PyTuple_Check(a)) return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  const Py_ssize_t size = PyTuple_Size(a);
  if (size != PyTuple_Size(b)) return false;
  for (Py_ssize_t index = 0; index < size; ++index) {
    if (!same(PyTuple_GetItem(a, index), PyTuple_GetItem(b, index))) return false;
  }
  return true;
}

// Borrowed. Null, with an error set, if the look-up itself fails.
inline PyObject* item(PyObject* container, PyObject* key, PyObject* missing) {
  if (!PyDict_CheckExact(container) && !PyDict_Check(container)) {
    return PyTuple_GetItem(container, PyLong_AsSsize_t(key));
  }
  PyObject* found = PyDict_GetItemWithError(container, key);
  return found || PyErr_Occurred() ? found : missing;
}

inline Owned attribute(PyObject* owner, PyObject* name, PyObject* missing) {
  Owned found(PyObject_GetAttr(owner, name));
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
  PyErr_Clear();
  return share(missing);
}

inline Owned field(PyObject* owner, const Step& step) {
  if (!step.part) return Owned(step.get ? step.get(step.key, owner, nullptr) : nullptr);
  PyObject* found = step.part(owner);
  return share(found || PyErr_Occurred() ? found : Py_None);
}

// False, perhaps with an error set, if a read or a check fails.
inline bool run(const Step& step, Slots& slots, PyObject* missing) {
  PyObject *value = slots[step.slot], *key = step.key;
  Owned read;
  // clang-format off
  switch (step.action) {
    case kConstant:   return true;
    case kAttribute:  read = attribute(value, key, missing); break;
    case kItem:       read = share(item(value, key, missing)); break;
    case kNamespace:  read.reset(PyObject_GenericGetDict(value, nullptr)); break;
    case kField:      read = field(value, step); break;
    case kLength:     if (PyDict_Check(value)) read.reset(PyLong_FromSsize_t(PyDict_Size(value))); break;
    case kApply:      read.reset(PyObject_CallFunctionObjArgs(key, value, nullptr)); break;
    case kAsk:        read.reset(call(key, nullptr, 0)); break;
    case kIs:         return value == key;
    case kSame:       return same(value, key);
    case kTypeIs:     return Py_TYPE(value) == reinterpret_cast<PyTypeObject*>(key);
    case kIsInstance: return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(key));
    case kIsSlot:     return value == slots[step.other];
    case kIsNotSlot:  return value != slots[step.other];
  }
  // clang-format on
  if (!read || step.expected) return read && read.get() == step.expected;
  slots.fill(step.target, std::move(read));
  return true;
}

// In guard.cpp.
const Guard& guard_in(PyObject* pair);
bool entries_hold(const Guard& guard);
bool take_arguments(const Guard& guard, PyObject* const* arguments, Slots& slots);  // function, args and kwargs
PyObject* operands_in(const Guard& guard, const Slots& slots);
PyObject* operands(PyObject* pair, PyObject* const* arguments, Py_ssize_t count);
