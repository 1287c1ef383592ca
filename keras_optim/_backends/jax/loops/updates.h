// Runs `part` on some weights of one shape. Each has OWN arguments, and SHARED
// scalars follow. A weight's results replace its arguments WRITTEN.

struct Task {
  static const int64_t WIDTH = OWN + SHARED;
  static const int64_t RESULTS = sizeof WRITTEN / sizeof *WRITTEN;
  static const int64_t LENGTH = (PIECE + UNIT - 1) / UNIT * UNIT;
  int64_t count, entries, cuts, pieces, size;
  void** tables;

  Task(XLA_FFI_CallFrame* frame) {
    void** arguments = frame->args.args;
    count = frame->rets.size / RESULTS;
    entries = size_of(frame->rets.rets[0]);
    cuts = (entries + LENGTH - 1) / LENGTH;
    pieces = count * cuts, size = count * entries;
    tables = new void*[count * WIDTH];
    for (int64_t i = 0; i < count; i++)
      for (int64_t j = 0; j < WIDTH; j++) {
        int64_t row = j < OWN ? i : count - 1;
        tables[i * WIDTH + j] = data_of(arguments[row * OWN + j]);
      }
  }

  ~Task() { delete[] tables; }

  void run(int64_t piece) {
    int64_t begin = piece % cuts * LENGTH;
    int64_t end = minimum(begin + LENGTH, entries);
    part(1, begin, end, false, tables + piece / cuts * WIDTH, 1);
  }

  void finish() {
    for (int64_t i = 0; i < count; i++)
      part(1, 0, 0, true, tables + i * WIDTH, 1);
  }
};

// Before anything is written: each result must lie where its argument does.
static XLA_FFI_Error* misplaced(XLA_FFI_CallFrame* frame) {
  for (int64_t i = 0; i < frame->rets.size; i++) {
    int64_t old = i / Task::RESULTS * OWN + WRITTEN[i % Task::RESULTS];
    if (data_of(frame->rets.rets[i]) == data_of(frame->args.args[old])) continue;
    XLA_FFI_Error_Create_Args error =
        ARGS(Error_Create, "keras_optim: XLA did not alias a result",
             XLA_FFI_Error_Code_INTERNAL);
    return frame->api->XLA_FFI_Error_Create(&error);
  }
  return nullptr;
}

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* error = misplaced(frame);
  return error ? error : handle<Task>(frame);
}
