#include "guard.h"

#include "guard_steps.h"

// 0 if that is not known.
static std::uint64_t changes_so_far(const Guard& guard) {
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

static Guard* guard_in_capsule(PyObject* capsule) {
  return static_cast<Guard*>(PyCapsule_GetPointer(capsule, nullptr));
}
const Guard& guard_in(PyObject* pair) { return *guard_in_capsule(PyTuple_GetItem(pair, 0)); }

bool take_arguments(const Guard& guard, PyObject* const* arguments, Slots& slots) {
  PyObject *args = arguments[1], *kwargs = arguments[2], *name, *value;
  if (PyTuple_Size(args) != guard.argument_count || PyDict_Size(kwargs) != PyTuple_Size(guard.keywords)) return false;
  slots.fill(0, share(arguments[0]));
  for (Py_ssize_t index = 0; index < guard.argument_count; ++index) {
    slots.fill(1 + index, share(PyTuple_GetItem(args, index)));
  }
  for (Py_ssize_t position = 0, index = 0; PyDict_Next(kwargs, &position, &name, &value); ++index) {
    if (!same(name, PyTuple_GetItem(guard.keywords, index))) return false;
    slots.fill(1 + guard.argument_count + index, share(value));
  }
  return true;
}

PyObject* operands_in(const Guard& guard, const Slots& slots) {
  PyObject* operands = PyTuple_New(guard.operand_slots.size());
  for (std::size_t index = 0; operands && index < guard.operand_slots.size(); ++index) {
    PyTuple_SetItem(operands, index, Py_NewRef(slots[guard.operand_slots[index]]));
  }
  return operands;
}

PyObject* operands(PyObject* pair, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(arguments[1]) || !PyDict_Check(arguments[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  const Guard& guard = guard_in(pair);
  Slots slots(guard.known);
  if (!take_arguments(guard, arguments, slots) || !entries_hold(guard)) return none_unless_interrupted();
  for (const Step& step : guard.steps) {
    if (!run(step, slots, guard.missing)) return none_unless_interrupted();
  }
  return operands_in(guard, slots);
}

namespace {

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
