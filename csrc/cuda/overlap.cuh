// Programmatic dependent launch: a kernel starts while the one before it drains.
#pragma once

// Lets the next kernel's launch overlap this one. No memory may be touched before this call.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
