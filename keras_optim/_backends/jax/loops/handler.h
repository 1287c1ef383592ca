// Runs a `Task` for XLA, in pieces, on XLA's own threads. A task is made from
// the call's frame, and has `size`, `pieces`, `run(piece)` and `finish()`.

#include "xla/ffi/api/c_api.h"

#define ARGS(name, ...) {XLA_FFI_##name##_Args_STRUCT_SIZE, nullptr, __VA_ARGS__}

// Waking a thread for fewer entries costs more than it saves.
const int64_t PIECE = 65536;

static int64_t size_of(void* buffer) {
  auto* own = (XLA_FFI_Buffer*) buffer;
  int64_t size = 1;
  for (int i = 0; i < own->rank; i++) size *= own->dims[i];
  return size;
}

static void* data_of(void* buffer) { return ((XLA_FFI_Buffer*) buffer)->data; }

static bool failed(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = ARGS(Error_Destroy, error);
  if (error) api->XLA_FFI_Error_Destroy(&args);
  return error;
}

template <class Task> struct Job {
  Task task;
  const XLA_FFI_Api* api;
  XLA_FFI_Future* future = nullptr;
  int64_t taken = 0, workers = 1;

  Job(XLA_FFI_CallFrame* frame) : task(frame), api(frame->api) {}

  // No worker waits for another. The last to leave tells XLA.
  static void work(void* data) {
    Job* job = (Job*) data;
    for (;;) {
      int64_t piece = __atomic_fetch_add(&job->taken, 1, __ATOMIC_RELAXED);
      if (piece >= job->task.pieces) break;
      job->task.run(piece);
    }
    if (__atomic_sub_fetch(&job->workers, 1, __ATOMIC_ACQ_REL)) return;
    job->task.finish();
    auto* api = job->api;
    XLA_FFI_Future_SetAvailable_Args done =
        ARGS(Future_SetAvailable, job->future);
    delete job;
    if (done.future) failed(api, api->XLA_FFI_Future_SetAvailable(&done));
  }

  // Where XLA has no threads to give, the caller's does all the work.
  void share(XLA_FFI_CallFrame* frame) {
    int64_t count = 1;
    XLA_FFI_ThreadPool_NumThreads_Args pool =
        ARGS(ThreadPool_NumThreads, frame->ctx, &count);
    if (failed(api, api->XLA_FFI_ThreadPool_NumThreads(&pool))) return;
    if (count > task.size / PIECE) count = task.size / PIECE;
    XLA_FFI_Future_Create_Args made = ARGS(Future_Create, nullptr);
    if (count < 2 || failed(api, api->XLA_FFI_Future_Create(&made))) return;
    frame->future = future = made.future;
    workers = count;
    XLA_FFI_ThreadPool_Schedule_Args helper =
        ARGS(ThreadPool_Schedule, frame->ctx, work, this);
    for (int64_t i = 1; i < count; i++)
      if (failed(api, api->XLA_FFI_ThreadPool_Schedule(&helper))) work(this);
  }
};

template <class Task> XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    auto* metadata = ((XLA_FFI_Metadata_Extension*) extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr,
                             XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  auto* job = new Job<Task>(frame);
  job->share(frame);
  Job<Task>::work(job);
  return nullptr;
}
