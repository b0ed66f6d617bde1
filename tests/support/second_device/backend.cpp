// "twin": a torch backend with two devices whose memory is ordinary host memory.
// It lets device code run for real on a machine with no GPU. Its figures say nothing about a GPU's speed.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;

constexpr auto kTwin = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 2;
constexpr size_t kBlock = 512;

thread_local DeviceIndex current_index = 0;

enum Counter { kCopiesIn, kPinnedAsyncCopiesIn, kEventsRecorded, kEventsAwaited, kCounterCount };
std::array<std::atomic<long>, kCounterCount> counters;

// Never destroyed: tensors may be freed while the process exits.
struct Ledger {
  std::mutex mutex;
  std::array<c10::CachingDeviceAllocator::DeviceStats, kDeviceCount> stats;
  std::map<const char*, size_t> pinned;
}& ledger = *new Ledger;

size_t capacity() {
  const char* bytes = std::getenv("TWIN_CAPACITY");
  return bytes ? std::strtoull(bytes, nullptr, 10) : size_t{4} << 30;
}

// ---- Device memory. Mapped and touched block by block, so that its share of RSS is exactly known.

struct Block {
  void* address;
  size_t size;
  DeviceIndex index;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  munmap(block->address, block->size);
  std::lock_guard lock(ledger.mutex);
  ledger.stats[block->index].allocated_bytes[0].decrease(block->size);
  ledger.stats[block->index].reserved_bytes[0].decrease(block->size);
}

struct TwinAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    const Device device(kTwin, current_index);
    if (wanted == 0) return {nullptr, device};
    const size_t size = (wanted + kBlock - 1) / kBlock * kBlock;
    {
      std::lock_guard lock(ledger.mutex);
      auto& stats = ledger.stats[current_index];
      TORCH_CHECK_WITH(OutOfMemoryError, stats.allocated_bytes[0].current + size <= capacity(), "twin out of memory");
      stats.allocated_bytes[0].increase(size);
      stats.reserved_bytes[0].increase(size);
    }
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    TORCH_CHECK(address != MAP_FAILED, "the host has no memory left for the twin device");
    return {address, new Block{address, size, current_index}, free_block, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    std::lock_guard lock(ledger.mutex);
    return ledger.stats[index];
  }
  void resetPeakStats(DeviceIndex index) override {
    std::lock_guard lock(ledger.mutex);
    ledger.stats[index].allocated_bytes[0].reset_peak();
    ledger.stats[index].reserved_bytes[0].reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {capacity() - getDeviceStats(index).reserved_bytes[0].current, capacity()};
  }
}& device_allocator = *new TwinAllocator;

// ---- Pinned host memory: ordinary memory that we keep a list of.

bool is_pinned(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(ledger.mutex);
  auto after = ledger.pinned.upper_bound(address);
  return after != ledger.pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

void free_pinned(void* address) {
  std::lock_guard lock(ledger.mutex);
  ledger.pinned.erase(static_cast<char*>(address));
  std::free(address);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* address = std::malloc(size + 1);
    std::lock_guard lock(ledger.mutex);
    ledger.pinned[static_cast<char*>(address)] = size;
    return {address, address, free_pinned, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
}& pinned_allocator = *new PinnedAllocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

// ---- The current device, one stream each, and events. All work is synchronous, so events only count.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kTwin; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kTwin, current_index}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "there is no ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Stream getStream(Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeDevice(DeviceIndex) const override {}
  void record(void** event, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = &counters;
    counters[kEventsRecorded]++;
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { counters[kEventsAwaited]++; }
};

// ---- Operators. Whatever is not listed runs on the CPU.

using MaybeDtype = std::optional<c10::ScalarType>;
using MaybeLayout = std::optional<c10::Layout>;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef shape, MaybeDtype dtype, MaybeLayout, std::optional<Device> device, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef stride, MaybeDtype dtype, MaybeLayout, std::optional<Device> device,
                     std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, stride, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (source.is_cpu()) {
    counters[kCopiesIn]++;
    counters[kPinnedAsyncCopiesIn] += non_blocking && is_pinned(source.const_data_ptr());
  }
  seen_from_host(target).copy_(seen_from_host(source));
  return target;
}

Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef shape, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  stride.data() ? impl->set_sizes_and_strides(shape, stride) : impl->set_sizes_contiguous(shape);
  impl->set_storage_offset(offset);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  const int64_t length = storage.nbytes() / tensor.element_size();
  return set_view(tensor, std::move(storage), 0, {length}, {1});
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (source.sizes() != target.sizes()) {
    Tensor resized = target, fresh = target.new_empty(source.sizes());
    set_view(resized, fresh.storage(), 0, fresh.sizes(), fresh.strides());
  }
  return copy_from(source, target, false);
}

c10::Scalar item(const Tensor& tensor) { return seen_from_host(tensor).item(); }

// The CPU fallback would stage a whole copy on the host, which a GPU does not.
Tensor& zero(Tensor& tensor) {
  if (tensor.numel()) seen_from_host(tensor).zero_();
  return tensor;
}

// As for CUDA: `module.to` then keeps each Parameter object, and so keeps ties.
bool can_swap_data(const Tensor&, const Tensor&) { return true; }

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

const bool registered = [] {
  c10::SetAllocator(kTwin, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("zero_", zero);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>()); }

extern "C" long twin_counter(int which) { return counters[which]; }
