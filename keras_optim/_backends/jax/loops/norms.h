// The norm of each float32 argument. In float64, no square leaves the range.
// Sums are taken in a fixed order, whatever the CPU and its number of threads.

struct Task {
  static const int LANES = 32;
  struct Piece {
    const float* values;
    int64_t length, owner;
    double sum;
  }* parts;
  int64_t pieces = 0, size = 0;
  float* norms;

  Task(XLA_FFI_CallFrame* frame) : norms((float*) data_of(*frame->rets.rets)) {
    int64_t count = frame->args.size;
    void** tensors = frame->args.args;
    for (int64_t i = 0; i < count; i++) size += size_of(tensors[i]);
    parts = new Piece[count + size / PIECE];
    for (int64_t i = 0; i < count; i++) {
      auto* values = (const float*) data_of(tensors[i]);
      int64_t left = size_of(tensors[i]);
      for (; left > PIECE; left -= PIECE, values += PIECE)
        parts[pieces++] = {values, PIECE, i, 0};
      parts[pieces++] = {values, left, i, 0};
    }
  }

  ~Task() { delete[] parts; }

  void run(int64_t piece) {
    const float* x = parts[piece].values;
    int64_t left = parts[piece].length;
    double lanes[LANES] = {}, sum = 0;
    for (; left >= LANES; left -= LANES, x += LANES)
#pragma GCC unroll 32
      for (int i = 0; i < LANES; i++) lanes[i] += (double) x[i] * x[i];
    for (int i = 0; i < left; i++) sum += (double) x[i] * x[i];
    for (double lane : lanes) sum += lane;
    parts[piece].sum = sum;
  }

  void finish() {
    for (int64_t i = 0; i < pieces; i++) {
      bool continues = i + 1 < pieces && parts[i + 1].owner == parts[i].owner;
      if (continues) parts[i + 1].sum += parts[i].sum;
      else norms[parts[i].owner] = __builtin_sqrt(parts[i].sum);
    }
  }
};

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  return handle<Task>(frame);
}
