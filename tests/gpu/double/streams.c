/* The double's streams and events: work is queued, and runs only when something waits for it. */
#include <stdlib.h>

#include "tests/gpu/double/state.h"
#include "tests/gpu/double/work.h"

struct queued {
    struct queued *next;
    struct work work;
};

struct stream {
    int device;
    struct queued *oldest, **end;
    uint64_t queued, finished;
};

struct event {
    int device;
    struct stream *stream; /* NULL until it is recorded */
    uint64_t queued;       /* the stream's count at that time */
};

static cudaError_t check_handle(int device, const char *what)
{
    if (device == current_device) return cudaSuccess;
    return misuse(cudaErrorInvalidResourceHandle, "device %d's %s was used on a thread set to device %d",
                  device, what, current_device);
}

static cudaError_t run_until(struct stream *stream, uint64_t finished)
{
    cudaError_t *ruin = &double_state.ruin[stream->device];
    for (; stream->oldest && stream->finished < finished; stream->finished++) {
        struct queued *oldest = stream->oldest;
        if (!*ruin) *ruin = work_run(&oldest->work, stream->device);
        stream->oldest = oldest->next;
        if (!stream->oldest) stream->end = &stream->oldest;
        free(oldest);
    }
    return *ruin;
}

static cudaError_t enqueue(struct stream *stream, struct work work)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) result = check_handle(stream->device, "stream");
    if (!result) result = work_check(&work, stream->device);
    if (result) return api_call_end(result);
    if (work.kind == WORK_LAUNCH) work.launch.number = ++double_state.counts.launches;
    struct queued *newest = allocate_or_abort(sizeof *newest);
    newest->work = work;
    *stream->end = newest;
    stream->end = &newest->next;
    stream->queued++;
    return api_call_end(cudaSuccess);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return enqueue(stream, (struct work){WORK_COPY, .copy = {to, from, bytes, kind}});
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream)
{
    return enqueue(stream, (struct work){WORK_FILL, .fill = {memory, value, bytes}});
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 threads, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    (void)shared_bytes;
    struct work work = {WORK_LAUNCH, .launch = {.grid = grid, .threads = threads}};
    work.launch.kernel = (void (*)(const struct update *))kernel;
    work.launch.table = *(const struct update **)arguments[0];
    return enqueue(stream, work);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    (void)flags;
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (result) return api_call_end(result);
    *stream = allocate_or_abort(sizeof **stream);
    **stream = (struct stream){.device = current_device, .end = &(*stream)->oldest};
    double_state.counts.live++;
    return api_call_end(cudaSuccess);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) result = check_handle(stream->device, "stream");
    return api_call_end(result ? result : run_until(stream, stream->queued));
}

/* As in CUDA, its work still runs. */
cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    api_call_begin(CALL_THAT_FREES);
    run_until(stream, stream->queued);
    free(stream);
    double_state.counts.live--;
    return api_call_end(cudaSuccess);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    (void)flags;
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (result) return api_call_end(result);
    *event = allocate_or_abort(sizeof **event);
    (*event)->device = current_device;
    double_state.counts.live++;
    return api_call_end(cudaSuccess);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) result = check_handle(event->device, "event");
    if (!result) result = check_handle(stream->device, "stream");
    if (!result) *event = (struct event){event->device, stream, stream->queued};
    return api_call_end(result);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    cudaError_t result = api_call_begin(CALL_ON_DEVICE);
    if (!result) result = check_handle(event->device, "event");
    if (!result && event->stream) result = run_until(event->stream, event->queued);
    return api_call_end(result);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    api_call_begin(CALL_THAT_FREES);
    free(event);
    double_state.counts.live--;
    return api_call_end(cudaSuccess);
}
