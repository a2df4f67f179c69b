// A guard for one layer's calls. Of its thousand steps most look into dicts, and will give the same again for as long
// as Python reports no change to any of those. So a shorter guard is made of the others.
#include "guard.h"
#include "guard_steps.h"

namespace {

// Its known values are borrowed from watched dicts. They are gone, perhaps, once the count of changes has moved.
struct Shortened {
  Guard guard;
  const std::uint64_t* changes;
  std::uint64_t made_at;

  bool is_current() const { return *changes == made_at; }
};

struct Memory {
  std::vector<int> fleeting;  // the slots of the arguments whose dicts are not worth watching
  std::shared_ptr<const Shortened> shortened;
  int uses = 0, pause = 0;  // if dicts change all the time, shortening costs more than it saves
};

constexpr int kUsesThatPay = 3, kPause = 32;

enum Standing { kOpen, kSettled, kFleeting };  // of a slot

// An object of a class written in C cannot be given another class, unless it is a Python module.
bool keeps_its_class(PyObject* value) {
  return !(PyType_GetFlags(Py_TYPE(value)) & Py_TPFLAGS_HEAPTYPE) && !PyModule_Check(value);
}

bool is_settled(const Step& step, const Slots& slots, const std::vector<Standing>& standing) {
  PyObject* value = slots[step.slot];
  if (standing[step.slot] != kSettled) return false;
  // clang-format off
  switch (step.action) {
    case kItem: case kLength:       return PyDict_Check(value) ? changes_of(value) != nullptr : step.action == kItem;
    case kIs: case kSame:           return true;
    case kTypeIs: case kIsInstance: return keeps_its_class(value);
    case kIsSlot: case kIsNotSlot:  return standing[step.other] == kSettled;
    default:                        return false;
  }
  // clang-format on
}

// Numbers the slots that are still in use from 0 up, so that they take few lines of the cache.
void renumber(Guard& guard, const Slots& slots, const std::vector<Standing>& standing, int argument_slots) {
  std::vector<int> places(standing.size(), -1);
  const auto move = [&](int& slot) {
    if (places[slot] < 0) {
      places[slot] = guard.known.size();
      guard.known.push_back(standing[slot] == kSettled ? slots[slot] : nullptr);
    }
    slot = places[slot];
  };
  for (int index = 0; index < argument_slots; ++index) {
    int slot = index;
    move(slot);
  }
  for (Step& step : guard.steps) {
    move(step.slot);
    move(step.other);
    if (!step.expected) move(step.target);
  }
  for (int& slot : guard.operand_slots) move(slot);
}

// Null, perhaps with an error set, if the guard does not hold.
std::shared_ptr<const Shortened> shorten(const Guard& whole, const Memory& memory, PyObject* const* arguments) {
  auto made = std::make_shared<Shortened>();
  made->changes = changes_of(PyEval_GetBuiltins());
  made->made_at = *made->changes;
  Slots slots(whole.known);
  if (!take_arguments(whole, arguments, slots) || !entries_hold(whole)) return nullptr;

  std::vector<Standing> standing;
  for (PyObject* known : whole.known) standing.push_back(known ? kSettled : kOpen);
  for (const int slot : memory.fleeting) standing[slot] = kFleeting;
  for (Step step : whole.steps) {
    const bool settled = is_settled(step, slots, standing), fills = step.action < kIs && !step.expected;
    if (!run(step, slots, whole.missing)) return nullptr;
    if (fills && standing[step.slot] == kFleeting) standing[step.target] = kFleeting;
    if (fills && settled) standing[step.target] = kSettled;
    // An object can be given another `__dict__`, so this is read again, but all within it is settled.
    if (fills && step.action == kNamespace && standing[step.target] == kOpen && changes_of(slots[step.target])) {
      step.expected = slots[step.target];
      standing[step.target] = kSettled;
    }
    if (!settled) made->guard.steps.push_back(step);
  }
  Guard& guard = made->guard;
  guard.operand_slots = whole.operand_slots;
  guard.argument_count = whole.argument_count;
  guard.keywords = whole.keywords;
  guard.missing = whole.missing;
  renumber(guard, slots, standing, 1 + whole.argument_count + PyTuple_Size(whole.keywords));
  return made;
}

// Null, perhaps with an error set, unless it holds. A step may run Python code, and so let dicts change.
PyObject* evaluate(const Shortened& shortened, PyObject* const* arguments) {
  if (!shortened.is_current()) return nullptr;
  Slots slots(shortened.guard.known);
  if (!take_arguments(shortened.guard, arguments, slots)) return nullptr;
  for (const Step& step : shortened.guard.steps) {
    if (!run(step, slots, shortened.guard.missing) || !shortened.is_current()) return nullptr;
  }
  return operands_in(shortened.guard, slots);
}

Memory* memory_in(PyObject* capsule) { return static_cast<Memory*>(PyCapsule_GetPointer(capsule, nullptr)); }

// `self` is the memory's capsule, and what the whole guard is bound to.
PyObject* remembered_operands(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  Memory& memory = *memory_in(PyTuple_GetItem(self, 0));
  PyObject* pair = PyTuple_GetItem(self, 1);
  if (count != 3 || !PyTuple_Check(arguments[1]) || !PyDict_Check(arguments[2]))
    return operands(pair, arguments, count);

  if (const auto shortened = memory.shortened) {
    if (PyObject* found = evaluate(*shortened, arguments)) {
      memory.uses = std::min(memory.uses + 1, kUsesThatPay);
      return found;
    }
    if (!Owned(none_unless_interrupted())) return nullptr;
  }
  Owned found(operands(pair, arguments, count));
  if (!found || found.get() == Py_None || --memory.pause > 0) return found.release();
  memory.pause = memory.shortened && memory.uses < kUsesThatPay ? kPause : 0;
  memory.uses = 0;
  memory.shortened = shorten(guard_in(pair), memory, arguments);
  return Owned(none_unless_interrupted()) ? found.release() : nullptr;
}

PyMethodDef method = fast_method("operands", catching<remembered_operands>);

}  // namespace

PyObject* remembering(PyObject*, PyObject* parameters) {
  PyObject *whole, *fleeting;
  if (!PyArg_ParseTuple(parameters, "O!O!", &PyCFunction_Type, &whole, &PyTuple_Type, &fleeting)) return nullptr;
  if (!counts_all_dicts_as_one()) return Py_NewRef(whole);

  PyObject* pair = PyCFunction_GetSelf(whole);
  auto memory = std::make_unique<Memory>();
  for (Py_ssize_t index = 0; index < PyTuple_Size(fleeting); ++index) {
    const std::size_t slot = PyLong_AsSize_t(PyTuple_GetItem(fleeting, index));
    if (slot >= guard_in(pair).known.size()) return out_of_date();
    memory->fleeting.push_back(slot);
  }
  const Owned capsule(PyCapsule_New(memory.get(), nullptr, [](PyObject* self) { delete memory_in(self); }));
  if (!capsule) return nullptr;
  memory.release();
  const Owned self(PyTuple_Pack(2, capsule.get(), pair));
  return self ? PyCFunction_NewEx(&method, self.get(), nullptr) : nullptr;
}
