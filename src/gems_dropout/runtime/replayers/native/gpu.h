// The CUDA half: memory, the stream, the generator and the launch. It needs the driver, and no toolkit.
#pragma once

#include "plan.h"

#ifdef GEMS_WITH_CUDA
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream);

namespace gems::gpu {

// Calls the driver's function `name`, which each place of call looks up once.
#define GEMS_DRIVER(name, ...)                                                    \
  do {                                                                            \
    static void* const function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); \
    call_driver(name, function, __VA_ARGS__);                                     \
  } while (false)

template <class... Arguments>
void call_driver(const char* name, void* function, Arguments... arguments) {
  TORCH_CHECK(function, "gems_dropout: the CUDA driver has no ", name);
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  TORCH_CHECK(status == 0, "gems_dropout: ", name, " failed with CUDA error ", status);
}

inline void* current_stream(c10::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0, "gems_dropout: no stream on ", device);
  return stream;
}

// A thread has no context until its first call of the runtime that needs one.
inline void ensure_context(c10::Device device) {
  void* context = nullptr;
  GEMS_DRIVER("cuCtxGetCurrent", &context);
  if (context) return;
  int handle = 0;
  GEMS_DRIVER("cuDeviceGet", &handle, int{device.index()});
  GEMS_DRIVER("cuDevicePrimaryCtxRetain", &context, handle);
  GEMS_DRIVER("cuCtxSetCurrent", context);
}

inline bool is_capturing(c10::Device device, void* stream) {
  if (!stream) return false;  // The default stream cannot be captured.
  const c10::DeviceGuard guard(device);
  ensure_context(device);
  int status = 0;
  GEMS_DRIVER("cuStreamIsCapturing", stream, &status);
  return status != 0;
}

// On the current device.
inline at::Tensor empty(const Buffer& buffer) {
  c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
  return at::detail::empty_strided_generic(buffer.shape, buffer.strides, allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), buffer.dtype);
}

inline Draw reserve(const std::optional<at::Generator>& given, c10::Device device, uint64_t advance) {
  const auto& generator = given ? *given : at::cuda::detail::getDefaultCUDAGenerator(device.index());
  TORCH_CHECK(generator.device().is_cuda(), "gems_dropout: expected a CUDA generator, but got one on ",
              generator.device());
  auto* source = generator.get<at::CUDAGeneratorImpl>();
  const std::lock_guard lock(source->mutex_);
  const at::PhiloxCudaState state = source->philox_cuda_state(advance);
  if (!state.captured_) return {state.seed_.val, state.offset_.val, 0};
  return {reinterpret_cast<uintptr_t>(state.seed_.ptr), state.offset_intragraph_,
          reinterpret_cast<uintptr_t>(state.offset_.ptr)};
}

// `values` holds each slot's address, then the fields of the draw. The device must be the current one.
inline void start(const Launch& launch, c10::ArrayRef<uint64_t> values, c10::Device device, void* stream) {
  ensure_context(device);
  c10::SmallVector<const uint64_t*, 64> parameters;
  for (const uint64_t& word : launch.words) parameters.push_back(&word);
  for (const auto& [at, slot] : launch.patches) parameters[at] = slot < 0 ? values.end() + slot : &values[slot];
  GEMS_DRIVER("cuLaunchKernel", launch.function, static_cast<unsigned>(launch.grid.first),
              static_cast<unsigned>(launch.grid.second), 1u, launch.threads, 1u, 1u, launch.shared_bytes, stream,
              parameters.data(), static_cast<void**>(nullptr));
}

}  // namespace gems::gpu
#else
namespace gems::gpu {

[[noreturn]] inline void absent() { C10_THROW_ERROR(NotImplementedError, "gems_dropout: this PyTorch has no CUDA"); }
inline void* current_stream(c10::Device) { absent(); }
inline bool is_capturing(c10::Device, void*) { absent(); }
inline at::Tensor empty(const Buffer&) { absent(); }
inline Draw reserve(const std::optional<at::Generator>&, c10::Device, uint64_t) { absent(); }
inline void start(const Launch&, c10::ArrayRef<uint64_t>, c10::Device, void*) { absent(); }

}  // namespace gems::gpu
#endif
