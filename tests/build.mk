# Each tests/test_*.c is a cmocka program, linked with tests/support/ and the product's internals.

TEST_NAMES := $(basename $(notdir $(wildcard tests/test_*.c)))
TEST_PROGRAMS := $(TEST_NAMES:%=$(BUILD)/tests/%)
# Their clients use shared memory by default, so they run once more over TCP.
CLIENT_TESTS := $(filter test_client% test_pipelining test_save test_paddle,$(TEST_NAMES))
TEST_SUPPORT := $(call objects,$(call sources_in,tests/support))
TEST_LIBS = $(SERVER_LIBS) $(shell $(PKG_CONFIG) --libs cmocka)
# Each tests/preload/*.c is a library that a test loads into a server, to make system calls fail.
TEST_PRELOADS := $(patsubst %.c,$(BUILD)/%.so,$(wildcard tests/preload/*.c))

TIDY_CFLAGS := -DTEST_BUILD='"$(abspath $(BUILD))"'
$(TEST_SUPPORT): EXTRA_CFLAGS := $(TIDY_CFLAGS)

$(TEST_PROGRAMS): $(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(TEST_SUPPORT) $(CORE)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/test_bench: $(call objects,cli/bench/model.c)

$(TEST_PRELOADS): $(BUILD)/%.so: %.c
	@mkdir -p $(@D)
	$(Q)$(CC) -std=gnu11 $(INCLUDES) $(WARNINGS) $(CFLAGS) -fPIC -shared -o $@ $< -ldl

.PHONY: test check check-scripts test-programs run-gpu-tests $(TEST_NAMES:%=run-%)
test-programs: $(PSERVER) $(TEST_PROGRAMS) $(TEST_PRELOADS) gpu-test-programs

# For one program: make run-test_client
$(TEST_NAMES:%=run-%): run-%: $(BUILD)/tests/% $(PSERVER) $(TEST_PRELOADS) $(BUILD)/tests/pserver-gpu-double
	$(Q)$<

run-gpu-tests: gpu-test-programs
	$(Q)set -e; for program in $(GPU_TEST_PROGRAMS); do $$program; done

# The cmocka programs, in this build alone.
check: $(TEST_NAMES:%=run-%) run-gpu-tests

check-scripts: all
	$(Q)set -e; for script in tests/*_test.sh; do BUILD=$(BUILD) $$script; done

# Sub-makes, because prerequisites would be built alongside the installation instead of after it.
test:
	$(Q)scripts/dependencies.sh install test
	$(Q)$(MAKE) --output-sync check
	$(Q)PSERVER_TRANSPORT=tcp $(MAKE) --output-sync $(CLIENT_TESTS:%=run-%)
	$(Q)$(MAKE) check-scripts
	$(Q)$(MAKE) --output-sync check BUILD=$(BUILD)/asan SANITIZE=address,undefined
	$(Q)$(MAKE) --output-sync check BUILD=$(BUILD)/tsan SANITIZE=thread
	@echo "All tests passed: plain, under ASan and UBSan, and under TSan."
