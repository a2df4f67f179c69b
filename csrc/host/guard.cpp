#include "guard.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "calls.h"
#include "cpython.h"

namespace {

// `Read` and `Check` in runtime/guard.py.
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

Owned share(PyObject* object) { return Owned(Py_XNewRef(object)); }

bool same(PyObject* a, PyObject* b) {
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
PyObject* item(PyObject* container, PyObject* key, PyObject* missing) {
  if (!PyDict_CheckExact(container) && !PyDict_Check(container)) {
    return PyTuple_GetItem(container, PyLong_AsSsize_t(key));
  }
  PyObject* found = PyDict_GetItemWithError(container, key);
  return found || PyErr_Occurred() ? found : missing;
}

Owned attribute(PyObject* owner, PyObject* name, PyObject* missing) {
  Owned found(PyObject_GetAttr(owner, name));
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
  PyErr_Clear();
  return share(missing);
}

Owned field(PyObject* owner, const Step& step) {
  if (!step.part) return Owned(step.get ? step.get(step.key, owner, nullptr) : nullptr);
  PyObject* found = step.part(owner);
  return share(found || PyErr_Occurred() ? found : Py_None);
}

// False, perhaps with an error set, if a read or a check fails.
bool run(const Step& step, Slots& slots, PyObject* missing) {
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

// 0 if that is not known.
std::uint64_t changes_so_far(const Guard& guard) {
  std::uint64_t total = 1;
  for (const std::uint64_t* count : guard.changes) {
    if (!count) return 0;
    total += *count;
  }
  return total;
}

bool entries_hold(const Guard& guard) {
  const std::uint64_t now = changes_so_far(guard);
  if (now && now == guard.entries_held_at) return true;
  for (const auto& [dict, key, expected] : guard.entries) {
    PyObject* found = PyDict_GetItemWithError(dict, key);
    if ((found ? found : guard.missing) != expected) return false;
  }
  guard.entries_held_at = now;
  return true;
}

// `slots` holds the function and its arguments.
PyObject* evaluate(const Guard& guard, Slots& slots) {
  if (!entries_hold(guard)) return none_unless_interrupted();
  for (const Step& step : guard.steps) {
    if (!run(step, slots, guard.missing)) return none_unless_interrupted();
  }
  PyObject* operands = PyTuple_New(guard.operand_slots.size());
  for (std::size_t index = 0; operands && index < guard.operand_slots.size(); ++index) {
    PyTuple_SetItem(operands, index, Py_NewRef(slots[guard.operand_slots[index]]));
  }
  return operands;
}

Guard* guard_in_capsule(PyObject* capsule) { return static_cast<Guard*>(PyCapsule_GetPointer(capsule, nullptr)); }
const Guard& guard_in(PyObject* pair) { return *guard_in_capsule(PyTuple_GetItem(pair, 0)); }

PyObject* operands(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(arguments[1]) || !PyDict_Check(arguments[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  const Guard& guard = guard_in(self);
  PyObject *args = arguments[1], *kwargs = arguments[2], *name, *value;
  if (PyTuple_Size(args) != guard.argument_count || PyDict_Size(kwargs) != PyTuple_Size(guard.keywords)) Py_RETURN_NONE;

  Slots slots(guard.known);
  slots.fill(0, share(arguments[0]));
  for (Py_ssize_t index = 0; index < guard.argument_count; ++index) {
    slots.fill(1 + index, share(PyTuple_GetItem(args, index)));
  }
  for (Py_ssize_t position = 0, index = 0; PyDict_Next(kwargs, &position, &name, &value); ++index) {
    if (!same(name, PyTuple_GetItem(guard.keywords, index))) return none_unless_interrupted();
    slots.fill(1 + guard.argument_count + index, share(value));
  }
  return evaluate(guard, slots);
}

PyMethodDef operands_method = fast_method("operands", catching<operands>);

void append(Guard& guard, Step step) {
  Step* last = guard.steps.empty() ? nullptr : &guard.steps.back();
  if (step.action == kIs && last && last->action < kIs && last->target == step.slot && !last->expected) {
    guard.known[step.slot] = last->expected = step.key;
    PyObject* container = guard.known[last->slot];
    if (last->action == kItem && container && PyDict_CheckExact(container) && PyUnicode_CheckExact(last->key)) {
      guard.entries.push_back({container, last->key, last->expected});
      const std::uint64_t* count = changes_of(container);
      if (!std::count(guard.changes.begin(), guard.changes.end(), count)) guard.changes.push_back(count);
      guard.steps.pop_back();
    }
    return;
  }
  if (step.action == kField) {
    step.part = function_part(step.key);
    step.get = reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(step.key), Py_tp_descr_get));
  }
  if (step.action < kIs) {
    step.target = guard.known.size();
    guard.known.push_back(step.action == kConstant ? step.key : nullptr);
  }
  if (step.action != kConstant) guard.steps.push_back(step);
}

// Fills in the steps and the operands' slots. False if one of them would reach past the slots that are filled by then.
bool parse(Guard& guard, PyObject* steps, PyObject* operand_slots) {
  const auto is_filled = [&](std::size_t slot) { return slot < guard.known.size(); };
  guard.known.resize(1 + guard.argument_count + PyTuple_Size(guard.keywords));
  for (Py_ssize_t index = 0; index < PyTuple_Size(steps); ++index) {
    Step step;
    if (!PyArg_ParseTuple(PyTuple_GetItem(steps, index), "iiO", &step.action, &step.slot, &step.key)) return false;
    if (step.action >= kIsSlot) step.other = PyLong_AsLong(step.key);
    if (!is_filled(step.slot) || !is_filled(step.other)) return false;
    append(guard, step);
  }
  for (Py_ssize_t index = 0; index < PyTuple_Size(operand_slots); ++index) {
    guard.operand_slots.push_back(PyLong_AsLong(PyTuple_GetItem(operand_slots, index)));
  }
  return std::all_of(guard.operand_slots.begin(), guard.operand_slots.end(), is_filled);
}

}  // namespace

PyObject* compile_guard(PyObject*, PyObject* parameters) {
  auto guard = std::make_unique<Guard>();
  PyObject *steps, *operand_slots;
  const bool parsed = PyArg_ParseTuple(parameters, "O!nO!O!O", &PyTuple_Type, &steps, &guard->argument_count,
                                       &PyTuple_Type, &guard->keywords, &PyTuple_Type, &operand_slots, &guard->missing);
  if (!parsed || guard->argument_count < 0 || !parse(*guard, steps, operand_slots)) return out_of_date();

  const Owned capsule(PyCapsule_New(guard.get(), nullptr, [](PyObject* self) { delete guard_in_capsule(self); }));
  if (!capsule) return nullptr;
  guard.release();
  const Owned pair(PyTuple_Pack(2, capsule.get(), parameters));
  return pair ? PyCFunction_NewEx(&operands_method, pair.get(), nullptr) : nullptr;
}
