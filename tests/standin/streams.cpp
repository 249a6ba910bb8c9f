// Streams, events, and the capture of a stream.

#include <memory>
#include <set>
#include <utility>

#include "driver.h"

namespace standin {

thread_local bool capturing;

namespace {

// One recording of an event. It has a time once its stream has reached it.
struct Mark {
  Stream* stream;
  bool reached = false;
  uint64_t ticks = 0;
};

struct Event {
  Context* context;
  std::shared_ptr<Mark> mark;
};

std::set<Stream*> streams;
std::set<Stream*> default_streams;

Stream* create_stream() { return *streams.insert(new Stream{current_context()}).first; }

// Runs a stream's work, as far as a mark if there is one.
Result advance(Stream* stream, const Mark* mark) {
  while (!(mark && mark->reached) && !faulted && !stream->queue.empty()) {
    const Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    task();
  }
  return faulted ? kLaunchFailed : kSuccess;
}

Result reach(const std::shared_ptr<Mark>& mark) {
  return mark && !mark->reached ? advance(mark->stream, mark.get()) : kSuccess;
}

}  // namespace

// The handles 0 to 2 name the current context's default streams. They are one here, which no other waits for.
Stream* named(Stream* handle) {
  if (uintptr_t(handle) > 2) return streams.count(handle) ? handle : nullptr;
  for (Stream* stream : default_streams) {
    if (stream->context == current_context()) return stream;
  }
  return *default_streams.insert(create_stream()).first;
}

Result submit(Stream* handle, Task task) {
  Stream* stream = named(handle);
  if (!stream) return kInvalidHandle;
  if (stream->capture_is_broken) return kCaptureInvalidated;
  stream->capture ? stream->capture->nodes.push_back(task) : stream->queue.push_back(task);
  return kSuccess;
}

Result drain(Stream* handle) { return named(handle) ? advance(named(handle), nullptr) : kInvalidHandle; }

Result drain(Context* context) {
  for (Stream* stream : streams) {
    if (stream->context == context) advance(stream, nullptr);
  }
  return faulted ? kLaunchFailed : kSuccess;
}

// From any thread, and in every mode of capture, this breaks each capture in the context.
API cuCtxSynchronize() {
  ENTER(kContext);
  bool broke = false;
  for (Stream* stream : streams) {
    if (stream->context == current_context() && stream->capture) broke = stream->capture_is_broken = true;
  }
  return broke ? kCaptureUnsupported : drain(current_context());
}

API cuStreamCreate(Stream** stream, unsigned) {
  ENTER(kContext);
  return give(stream, create_stream());
}

API cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

API cuStreamDestroy_v2(Stream* stream) {
  ENTER(kNoCapture, stream);
  const Result result = drain(stream);
  if (streams.erase(stream)) destroy(stream);
  return result;
}

API cuStreamSynchronize(Stream* stream) {
  ENTER(kNoCapture, stream);
  return drain(stream);
}

// The event may be another context's.
API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER(kNoCapture, stream, event);
  return submit(stream, [mark = event->mark] { reach(mark); });
}

API cuEventCreate(Event** event, unsigned) {
  ENTER(kContext);
  return give(event, new Event{current_context()});
}

API cuEventDestroy_v2(Event* event) {
  ENTER(kContext, event);
  event->mark.reset();
  return destroy(event);
}

API cuEventRecord(Event* event, Stream* handle) {
  ENTER(kContext, event, handle);
  Stream* stream = named(handle);
  if (!stream || stream->context != event->context) return kInvalidHandle;
  event->mark = std::make_shared<Mark>(Mark{stream});
  return submit(stream, [mark = event->mark] { mark->reached = true, mark->ticks = ticks; });
}

API cuEventSynchronize(Event* event) {
  ENTER(kNoCapture, event);
  return reach(event->mark);
}

API cuEventElapsedTime(float* ms, Event* start, Event* end) {
  ENTER(kNoCapture, start, end);
  if (start->context != end->context) return kInvalidHandle;
  if (!start->mark || !end->mark || !start->mark->reached || !end->mark->reached) return kNotReady;
  return give(ms, (end->mark->ticks - start->mark->ticks) * 1e-8 * (100 + setting("ATCA_STANDIN_SLOWDOWN", 0)));
}

API cuStreamBeginCapture_v2(Stream* stream, int) {
  ENTER(kNoCapture, stream);
  capturing = true;
  return give(&stream->capture, new Graph{stream->context});
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
  ENTER(kContext, stream);
  if (!stream->capture) return kIllegalState;
  capturing = false;
  std::unique_ptr<Graph> captured(std::exchange(stream->capture, nullptr));
  return std::exchange(stream->capture_is_broken, false) ? kCaptureInvalidated : give(graph, captured.release());
}

}  // namespace standin
