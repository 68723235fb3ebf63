# make            the server and the libraries; installs nothing
# make demo       train, kill, restart and save a real model; installs what is missing
# make test       every test, plain and under the sanitizers; installs what is missing
# make lint       clang-format, clang-tidy, shellcheck and ruff
# make test-torch the optimizers and saves against PyTorch, which PYTHON must have
# make bench      pserver beside its peers; installs them under $(BUILD)
# make install    into $(DESTDIR)$(PREFIX)
# make gpu-bundle the server and its GPU tests, packed for a host with nothing installed

VERSION := $(shell sed -n 's/^.define PS_VERSION "\(.*\)"/\1/p' include/pserver.h)
ABI_VERSION := 0
BUILD ?= build
# For instance SANITIZE=address,undefined, with a BUILD of its own.
SANITIZE ?=
PKG_CONFIG ?= pkg-config
OBJCOPY ?= objcopy
CFLAGS ?= -O2 -g
MAKEFLAGS += --no-builtin-rules --no-print-directory
ifeq ($(MAKELEVEL)$(filter clean,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(shell nproc)
endif
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all
Q := $(if $(V),,@)

CLIENT_PACKAGES := libprotobuf-c jansson gnutls
SERVER_PACKAGES := $(CLIENT_PACKAGES) lmdb libmicrohttpd libxxhash
# Expanded only in recipes, so that `make test` can install the packages first.
CLIENT_LIBS = $(shell $(PKG_CONFIG) --libs $(CLIENT_PACKAGES)) -lm -pthread
SERVER_LIBS = $(shell $(PKG_CONFIG) --libs $(SERVER_PACKAGES)) -lm -pthread
PACKAGE_CFLAGS = $(eval PACKAGE_CFLAGS := $(shell $(PKG_CONFIG) --cflags $(SERVER_PACKAGES)))$(PACKAGE_CFLAGS)

SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wformat=2 -Wundef -Wpointer-arith
# No fused multiply-add: every instruction set and the GPU must give the same bits.
MATH_FLAGS := -ffp-contract=off -fno-math-errno
INCLUDES := -I. -Iinclude -isystem $(BUILD)/gen -D_GNU_SOURCE
ALL_CFLAGS = -std=gnu11 $(INCLUDES) $(PACKAGE_CFLAGS) $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes \
	-Wvla $(MATH_FLAGS) -fopenmp-simd -fPIC -fvisibility=hidden -fstack-protector-strong -pthread \
	$(SANITIZE_FLAGS) $(CPPFLAGS) $(CFLAGS) $(EXTRA_CFLAGS)
ALL_LDFLAGS = $(SANITIZE_FLAGS) -Wl,--as-needed -Wl,-z,relro,-z,now $(LDFLAGS)

objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
sources_in = $(sort $(wildcard $(foreach folder,$(1),$(folder)/*.c $(folder)/*.proto)))
SCHEMAS := $(wildcard common/wire/*.proto store/*.proto)
GENERATED_HEADERS := $(SCHEMAS:%.proto=$(BUILD)/gen/%.pb-c.h)
COMMON_OBJECTS := $(call objects,$(call sources_in,common common/optim common/wire common/model))
PADDLE_OBJECTS := $(call objects,$(wildcard client/paddle.c))
CLIENT_OBJECTS := $(filter-out $(PADDLE_OBJECTS),$(call objects,$(call sources_in,client)))
SERVER_OBJECTS := $(call objects,$(call sources_in,store server http))
CLI_OBJECTS := $(call objects,$(call sources_in,cli cli/bench))
# Everything but main and the GPU back end, with its internal names: for the server and the tests.
CORE := $(BUILD)/obj/core.a
PSERVER := $(BUILD)/bin/pserver
LIBRARY_NAMES := pserver paddle_pserver_cclient
LIBRARIES := $(foreach name,$(LIBRARY_NAMES),$(BUILD)/lib/lib$(name).so $(BUILD)/lib/lib$(name).a)

# Defines GPU_OBJECTS and GPU_LIBS.
include cuda/build.mk

.PHONY: all clean build-dependencies
all: $(PSERVER) $(LIBRARIES)

clean:
	rm -rf $(BUILD)

build-dependencies:
	$(Q)scripts/dependencies.sh check build

$(BUILD)/gen/%.pb-c.c $(BUILD)/gen/%.pb-c.h: %.proto | build-dependencies
	@mkdir -p $(BUILD)/gen
	$(Q)protoc-c --c_out=$(BUILD)/gen $<

define compile
@mkdir -p $(@D)
@echo "  CC   $@"
$(Q)$(CC) $(ALL_CFLAGS) -MD -MP -c $< -o $@
endef

$(BUILD)/obj/%.o: %.c Makefile | $(GENERATED_HEADERS) build-dependencies
	$(compile)

$(BUILD)/obj/%.o: $(BUILD)/gen/%.pb-c.c Makefile
	$(compile)

$(call objects,common/optim/loops.c): EXTRA_CFLAGS := -O3

$(CORE): $(COMMON_OBJECTS) $(CLIENT_OBJECTS) $(PADDLE_OBJECTS) $(SERVER_OBJECTS)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

# $(call link,LIBRARIES)
define link
@mkdir -p $(@D)
@echo "  LINK $@"
$(Q)$(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(1)
endef

$(PSERVER): $(CLI_OBJECTS) $(GPU_OBJECTS) $(CORE)
	$(call link,$(SERVER_LIBS) $(GPU_LIBS))

# Each library is one object in which only the public names are global, so that neither its shared nor its
# static form can clash with a name in the program.
$(BUILD)/obj/libpserver.o: PUBLIC := ps_*
$(BUILD)/obj/libpaddle_pserver_cclient.o: PUBLIC := paddle_*
$(BUILD)/obj/libpaddle_pserver_cclient.o: $(PADDLE_OBJECTS)
$(LIBRARY_NAMES:%=$(BUILD)/obj/lib%.o): $(COMMON_OBJECTS) $(CLIENT_OBJECTS)
	$(Q)$(CC) -r -nostdlib -o $@ $^
	$(Q)$(OBJCOPY) --wildcard --keep-global-symbol='$(PUBLIC)' $@

$(BUILD)/lib/%.a: $(BUILD)/obj/%.o
	@mkdir -p $(@D)
	$(Q)rm -f $@ && $(AR) qcs $@ $<

$(BUILD)/lib/%.so.$(VERSION): $(BUILD)/obj/%.o
	$(call link,-shared -Xlinker -soname=$*.so.$(ABI_VERSION) $(CLIENT_LIBS))

$(BUILD)/lib/%.so: $(BUILD)/lib/%.so.$(VERSION)
	$(Q)ln -sf $(<F) $@.$(ABI_VERSION) && ln -sf $(<F) $@

-include scripts/bench.mk scripts/install.mk scripts/lint.mk examples/build.mk tests/build.mk tests/torch.mk tests/gpu/build.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
