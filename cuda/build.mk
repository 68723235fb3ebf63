# Defines GPU_OBJECTS and GPU_LIBS: the CUDA back end, or with NVCC empty a file that says there is none.

# nvcc's objects would suit neither a sanitizer's runtime nor another architecture.
ifeq ($(origin NVCC),undefined)
CC_IS_NATIVE := $(filter $(shell uname -m)-%,$(shell $(CC) -dumpmachine 2>/dev/null))
NVCC := $(if $(SANITIZE),,$(if $(CC_IS_NATIVE),$(shell command -v nvcc)))
endif

CUDA_SOURCES := $(sort $(wildcard cuda/*.cu))
# Without these two, the objects would need libstdc++.
CUDA_HOST_FLAGS := -fno-exceptions -fno-threadsafe-statics -fPIC -fvisibility=hidden -fstack-protector-strong

ifneq ($(NVCC),)
# nvcc 11.0 cannot list its architectures. Each also serves the later ones of its generation.
CUDA_ARCHITECTURES ?= $(or $(filter sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120,\
	$(shell $(NVCC) --list-gpu-code 2>/dev/null)),sm_75 sm_80)
# The driver compiles the oldest one's PTX for any card that is not listed.
CUDA_PTX = $(subst sm_,compute_,$(firstword $(CUDA_ARCHITECTURES)))
CUDA_CODE_FLAGS = $(foreach code,$(CUDA_ARCHITECTURES) $(CUDA_PTX),-gencode arch=$(CUDA_PTX),code=$(code))
# The CPU's arithmetic, bit for bit.
CUDA_MATH_FLAGS := --fmad=false --prec-div=true --prec-sqrt=true --ftz=false
ALL_NVCCFLAGS = -std=c++14 -O2 -g -lineinfo -I. -Iinclude -Werror all-warnings $(CUDA_MATH_FLAGS) \
	$(CUDA_CODE_FLAGS) $(addprefix -Xcompiler=,-Wall -Wextra -Werror $(CUDA_HOST_FLAGS)) $(NVCCFLAGS)

GPU_OBJECTS := $(call objects,$(CUDA_SOURCES))
# Toolkits keep their libraries in different places; nvcc knows its own.
GPU_LIBS = $(shell $(NVCC) $(NVCCFLAGS) --dryrun -c cuda/gpu.cu 2>&1 | sed -n 's/.* LIBRARIES=//p') \
	-lcudart_static -ldl -lrt -pthread

$(BUILD)/obj/cuda/%.o: cuda/%.cu cuda/build.mk
	@mkdir -p $(@D)
	@echo "  NVCC $@"
	$(Q)$(NVCC) $(ALL_NVCCFLAGS) -MD -MP -MF $(@:.o=.d) -c $< -o $@
else
GPU_OBJECTS := $(call objects,cuda/absent.c)
GPU_LIBS :=
CPU_ONLY_NOTE := $(if $(SANITIZE),,Building a CPU-only server: no nvcc. For GPUs: make NVCC=/path/to/nvcc)
endif

# This file changes when the choice does, so that the server is linked again.
CUDA_CHOICE := $(BUILD)/obj/cuda/choice
$(GPU_OBJECTS): $(CUDA_CHOICE)
.PHONY: check-cuda-choice
$(CUDA_CHOICE): check-cuda-choice
	@mkdir -p $(@D)
	$(if $(CPU_ONLY_NOTE),@echo "$(CPU_ONLY_NOTE)")
	$(Q)choice='$(NVCC) $(ALL_NVCCFLAGS)'; echo "$$choice" | cmp -s - $@ || echo "$$choice" >$@
