# The GPU back end's tests, on the test double of the CUDA runtime and, with nvcc, on the real one.

GPU_TESTS := $(BUILD)/tests/gpu
GPU_DOUBLE_TESTS := $(addprefix $(GPU_TESTS)/,test_double test_contract test_faults test_choice test_selftest)
GPU_REAL_TESTS := $(if $(NVCC),$(GPU_TESTS)/test_contract_real)
GPU_TEST_PROGRAMS := $(GPU_DOUBLE_TESTS) $(GPU_REAL_TESTS)
GPU_DOUBLE_SERVER := $(BUILD)/tests/pserver-gpu-double

GPU_DOUBLE_OBJECTS := $(CUDA_SOURCES:%.cu=$(BUILD)/obj/tests/gpu/%.o) \
	$(call objects,$(call sources_in,tests/gpu/double))
GPU_TEST_SUPPORT := $(call objects,tests/gpu/support.c)
GPU_TEST_LIBS = $(SERVER_LIBS) $(shell $(PKG_CONFIG) --libs cmocka)

# The same sources that nvcc compiles; only <cuda_runtime.h> differs.
$(BUILD)/obj/tests/gpu/cuda/%.o: cuda/%.cu Makefile cuda/build.mk tests/gpu/build.mk
	@mkdir -p $(@D)
	@echo "  CXX  $@"
	$(Q)$(CXX) -x c++ -std=c++14 -Itests/gpu/double $(INCLUDES) $(WARNINGS) $(MATH_FLAGS) $(CUDA_HOST_FLAGS) \
		-pthread $(SANITIZE_FLAGS) $(CPPFLAGS) $(CFLAGS) -MD -MP -c $< -o $@

# Objects come before $(CORE), whichever rule names them.
define link_gpu_test
@mkdir -p $(@D)
@echo "  LINK $@"
$(Q)$(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o,$^) $(CORE) $(GPU_TEST_LIBS) $(1)
endef

$(GPU_TESTS)/test_contract: $(call objects,tests/gpu/subject_double.c)
$(GPU_TESTS)/test_choice: $(call objects,cli/backends.c)
$(GPU_DOUBLE_TESTS): $(GPU_TESTS)/%: $(BUILD)/obj/tests/gpu/%.o $(GPU_TEST_SUPPORT) $(GPU_DOUBLE_OBJECTS) $(CORE)
	$(call link_gpu_test)

$(GPU_TESTS)/test_contract_real: $(call objects,tests/gpu/test_contract.c tests/gpu/subject_real.c) \
		$(GPU_TEST_SUPPORT) $(GPU_OBJECTS) $(CORE)
	$(call link_gpu_test,$(GPU_LIBS))

$(GPU_DOUBLE_SERVER): $(CLI_OBJECTS) $(GPU_DOUBLE_OBJECTS) $(CORE)
	$(call link,$(SERVER_LIBS))

.PHONY: gpu-test-programs gpu-bundle
gpu-test-programs: $(GPU_TEST_PROGRAMS) $(GPU_DOUBLE_SERVER)

ifneq ($(NVCC),)
gpu-bundle: $(PSERVER) $(GPU_REAL_TESTS) $(BUILD)/tests/test_backends
	$(Q)scripts/gpu-bundle.sh $(BUILD)/gpu-bundle $^
else
gpu-bundle:
	$(error the GPU bundle needs nvcc: put it on the PATH, or run make gpu-bundle NVCC=/path/to/nvcc)
endif
