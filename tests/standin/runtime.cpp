// CUDA's memory, streams and events on the host. Copies move real bytes in stream order.
// Kernels compute nothing: with torch's memory cache off, an operation's output is zeros.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "streams.h"

using Clock = std::chrono::steady_clock;
struct Mark {
    std::atomic<bool> done{false};
    Clock::time_point at;
};
struct CUevent_st {
    std::shared_ptr<Mark> mark;
};
struct CUstream_st {
    int device;
    std::deque<Step> steps;
};
struct Block {
    size_t size;
    cudaMemoryType type;
    int device;
};

namespace {
// Never destroyed: torch calls in while the process exits.
auto &lock = *new std::mutex;
auto &woken = *new std::condition_variable;
auto &streams = *new std::deque<CUstream_st>;
auto &defaults = *new std::map<int, CUstream_st *>;
auto &blocks = *new std::map<char *, Block>;
using Locked = std::unique_lock<std::mutex>;

std::atomic<double> query_seconds;
std::atomic<int> queries_held;

int device() { return standin_use_device(); }

// A device that has failed runs nothing more.
bool run(Step &step) { return !standin_sticky_error() && step(); }

bool python_started_this_thread() {
    static auto thread_state = (void *(*)())dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    return gettid() != getpid() && thread_state && thread_state();
}

CUstream_st *resolve(cudaStream_t stream) {
    if ((size_t)stream > 2) return stream;
    auto &found = defaults[device()];
    return found ? found : found = &streams.emplace_back(CUstream_st{device(), {}});
}

void work() {
    for (Locked held(lock);;) {
        bool moved = false, waiting = false;
        for (auto &stream : streams) {
            for (; !stream.steps.empty() && run(stream.steps.front()); moved = true)
                stream.steps.pop_front();
            waiting |= !stream.steps.empty();
        }
        if (!moved) woken.wait_for(held, std::chrono::microseconds(waiting ? 500 : 1000000));
    }
}

std::shared_ptr<Mark> mark(cudaStream_t stream) {
    auto made = std::make_shared<Mark>();
    enqueue(stream, [made] {
        made->at = Clock::now();
        return made->done = true;
    });
    return made;
}

cudaError_t await(std::shared_ptr<Mark> awaited) {
    while (awaited && !awaited->done && !standin_sticky_error()) usleep(200);
    return standin_sticky_error();
}

Block block_at(const void *address) {
    Locked held(lock);
    auto after = blocks.upper_bound((char *)address);
    if (after != blocks.begin() &&
        (char *)address < std::prev(after)->first + std::prev(after)->second.size)
        return std::prev(after)->second;
    return {0, cudaMemoryTypeUnregistered, -2};
}

cudaError_t allocate(void **address, size_t size, cudaMemoryType type) {
    if (auto error = standin_sticky_error()) return error;
    if (size > 16ULL << 30) return cudaErrorMemoryAllocation;
    *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Locked held(lock);
    blocks[(char *)*address] = {size + 1, type, device()};
    return cudaSuccess;
}
}  // namespace

void enqueue(cudaStream_t stream, Step step) {
    static std::once_flag started;
    std::call_once(started, [] { std::thread(work).detach(); });
    Locked held(lock);
    auto &steps = resolve(stream)->steps;
    if (steps.empty() && run(step)) return;
    steps.push_back(std::move(step));
    woken.notify_one();
}

int physical_device() {
    cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, device());
    return properties.uuid.bytes[3];
}

// ---- memory
cudaError_t cudaMalloc(void **address, size_t size) {
    return allocate(address, size, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
    return allocate(address, size, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void *) { return cudaSuccess; }  // queued steps may still use it
cudaError_t cudaFreeHost(void *) { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    standin_use_device();
    *free = *total = 16ULL << 30;
    return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    Block block = block_at(address);
    *attributes = {block.type, block.device, (void *)address, (void *)address};
    return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
    if (block_at(from).type == cudaMemoryTypeUnregistered)  // pageable memory is staged, or awaited
        enqueue(stream, [=, staged = std::string((char *)from, size)] {
            return !!memcpy(to, staged.data(), size);
        });
    else
        enqueue(stream, [=] { return !!memmove(to, from, size); });
    return block_at(to).type == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream)
                                                           : standin_sticky_error();
}
cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    enqueue(stream, [=] { return !!memset(to, value, size); });
    return standin_sticky_error();
}

// ---- streams and events
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    Locked held(lock);
    *stream = &streams.emplace_back(CUstream_st{device(), {}});
    return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await(mark(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    if (auto error = standin_sticky_error()) return error;
    Locked held(lock);
    return resolve(stream)->steps.empty() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaDeviceSynchronize() {
    for (;; usleep(200)) {
        Locked held(lock);
        bool busy = false;
        for (auto &stream : streams) busy |= stream.device == device() && !stream.steps.empty();
        if (!busy || standin_sticky_error()) return standin_sticky_error();
    }
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    standin_use_device();
    *event = new CUevent_st;
    return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    std::atomic_store(&event->mark, mark(stream));
    return standin_sticky_error();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (query_seconds && python_started_this_thread()) {
        queries_held++;
        std::this_thread::sleep_for(std::chrono::duration<double>(query_seconds.load()));
        queries_held--;
    }
    if (auto error = standin_sticky_error()) return error;
    // On ROCm, NCCL's watchdog skips its queries during a capture. In this build it does not.
    bool is_torchs_own = gettid() != getpid() && !python_started_this_thread();
    if (!is_torchs_own && query_spoils_capture()) return cudaErrorStreamCaptureUnsupported;
    auto latest = std::atomic_load(&event->mark);
    return !latest || latest->done ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return await(std::atomic_load(&event->mark));
}
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (auto error = standin_sticky_error()) return error;
    *milliseconds =
        std::chrono::duration<float, std::milli>(end->mark->at - start->mark->at).count();
    return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (auto latest = std::atomic_load(&event->mark))
        enqueue(stream, [latest] { return latest->done.load(); });
    return standin_sticky_error();
}

// For jobs, through ctypes: makes each query of an event take that long. The main thread and
// torch's own threads, such as NCCL's watchdog, are spared.
extern "C" void standin_hold_queries(double seconds) { query_seconds = seconds; }
extern "C" int standin_queries_held() { return queries_held; }

// For jobs, through ctypes: a kernel that keeps `stream` busy.
extern "C" void standin_kernel(cudaStream_t stream, double seconds) {
    enqueue(stream, [seconds, began = Clock::time_point()]() mutable {
        if (began == Clock::time_point()) began = Clock::now();
        return std::chrono::duration<double>(Clock::now() - began).count() >= seconds;
    });
}
