// A torch back end whose memory is apart from the host's, counted and limited. The CPU's kernels do its arithmetic.
// As CUDA does, it refuses operands from two devices, runs backward on a thread of its own and follows CUDA's autocast.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <atomic>
#include <utility>

using at::Tensor;
using Sizes = at::IntArrayRef;
using std::optional;

extern "C" {
std::atomic<int64_t> capacity, live, peak;  // bytes
std::atomic<int64_t> side_copies;           // to the host, on a stream other than the default
}

namespace {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

struct Block {
  void* data;
  int64_t size;
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  live -= block->size;
  c10::free_cpu(block->data);
}

struct Allocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    int64_t size = wanted;
    TORCH_CHECK_WITH(OutOfMemoryError, live + size <= capacity, "The simulated device is out of memory.");
    peak = std::max(peak.load(), live += size);
    auto* block = new Block{c10::alloc_cpu(size), size};
    return {block->data, block, release, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override { return {capacity - live, capacity}; }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
} allocator;

// Streams have names, but all work is done at once.
thread_local c10::Stream stream(c10::Stream::DEFAULT, DEVICE);

struct Guard : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream; }
  c10::Stream getNewStream(c10::Device, int) const override { return c10::Stream(c10::Stream::UNSAFE, DEVICE, 1); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override { return std::exchange(stream, next); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(at::kCPU); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = allocator.allocate(size);
    std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// The same bytes, as a CPU tensor.
Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  auto alias = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
  alias._set_conj(x.is_conj());
  return alias;
}

const Tensor& grow(const Tensor& x, Sizes sizes, optional<at::MemoryFormat> = {}) {
  if (x.sizes() == sizes) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t size = (x.storage_offset() + x.numel()) * x.itemsize();
  if (size > x.storage().nbytes()) Hooks().resizePrivateUse1Bytes(x.storage(), size);
  return x;
}

Tensor transfer(const Tensor& from, const Tensor& to, bool = false) {
  side_copies += stream.id() && to.is_cpu();
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) { return transfer(from, grow(to, from.sizes())); }

Tensor empty(Sizes sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>, optional<bool>,
             optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(Sizes sizes, Sizes strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& x, at::Storage storage, int64_t offset, Sizes sizes, Sizes strides) {
  auto dense = c10::contiguous_strides(sizes);
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? Sizes(dense) : strides, offset);
  return x;
}

// Only a number, or the indices of advanced indexing, may come from the host.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    auto tensors = argument.isTensorList() ? argument.toTensorVector() : std::vector<Tensor>();
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    for (const auto& x : tensors)
      TORCH_CHECK(!x.defined() || !x.is_cpu() || x.dim() == 0, op.schema().name(), " got tensors on two devices.");
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// Convolutions reach a back end under other names than the CPU's.
void convolve(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

void convolve_backward(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->insert(stack->end() - 7, c10::IValue());  // bias_sizes
  run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution_backward", ""), stack);
}

// CUDA's takes integers too, and mixtures of experts rely on that.
Tensor histogram(const Tensor& x, int64_t bins, const at::Scalar& low, const at::Scalar& high) {
  return at::histc(on_host(x).to(at::kDouble), bins, low, high).to(x.options());
}

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& mask,
                         double dropout, bool causal, optional<double> scale, bool grouped) {
  bool fits = query.size(-1) == value.size(-1) && !(mask && mask->requires_grad());
  return fits && query.stride(-1) == 1 && key.stride(-1) == 1 && value.stride(-1) == 1;  // 1 is flash, 0 math
}

}  // namespace

REGISTER_ALLOCATOR(TYPE, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
static const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", grow);
  m.impl("_copy_from", transfer);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  // So that `Module.to` keeps each parameter object, and with it tied weights, as it does for CUDA.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor& a, const Tensor& b) { return !a.is_meta() && !b.is_meta(); });
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("histc", histogram);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<convolve>());
  m.impl("convolution_backward_overrideable", torch::CppFunction::makeFromBoxedFunction<convolve_backward>());
}

TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at::autocast;
#define NARROW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define WIDEN(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define WIDEN_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(NARROW)
  AT_FORALL_FP32(WIDEN)
  AT_FORALL_FP32_SET_OPT_DTYPE(WIDEN_RESULT)
  AT_FORALL_PROMOTE(PROMOTE)
}
