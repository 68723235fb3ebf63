PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
INCLUDEDIR ?= $(PREFIX)/include
LIBDIR ?= $(PREFIX)/lib
PKGCONFIGDIR ?= $(LIBDIR)/pkgconfig
INSTALL ?= install
LDCONFIG ?= /sbin/ldconfig

PUBLIC_HEADERS := $(wildcard include/*.h)
# Folders are relative to ${prefix} where they can be, so that pkg-config can relocate an installation.
# The dependencies are Libs.private: as Requires.private they would bring in GnuTLS's own, which Debian
# does not install, and users of the shared libraries would need their development packages too.
PC_SUBSTITUTIONS = -e 's|@PREFIX@|$(PREFIX)|' -e 's|@VERSION@|$(VERSION)|' \
	-e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' -e 's|dir=$(PREFIX)/|dir=$${prefix}/|' \
	-e 's|@CLIENT_LIBS@|$(strip $(CLIENT_LIBS))|'
# The loader finds a library in /usr/local/lib only through its cache, which only root can refresh.
refresh_loader_cache = if [ -z "$(DESTDIR)" ] && [ "$$(id -u)" = 0 ]; then $(LDCONFIG) || true; fi

.PHONY: install uninstall
install: all
	$(Q)umask 022 && mkdir -p "$(DESTDIR)$(BINDIR)" "$(DESTDIR)$(INCLUDEDIR)" "$(DESTDIR)$(LIBDIR)" \
		"$(DESTDIR)$(PKGCONFIGDIR)"
	$(Q)$(INSTALL) -m 755 $(PSERVER) "$(DESTDIR)$(BINDIR)"
	$(Q)$(INSTALL) -m 644 $(PUBLIC_HEADERS) "$(DESTDIR)$(INCLUDEDIR)"
	$(Q)set -e; for name in $(LIBRARY_NAMES); do \
		$(INSTALL) -m 644 $(BUILD)/lib/lib$$name.a $(BUILD)/lib/lib$$name.so.$(VERSION) "$(DESTDIR)$(LIBDIR)"; \
		ln -sf lib$$name.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/lib$$name.so.$(ABI_VERSION)"; \
		ln -sf lib$$name.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/lib$$name.so"; \
		sed $(PC_SUBSTITUTIONS) scripts/$$name.pc.in >"$(DESTDIR)$(PKGCONFIGDIR)/$$name.pc"; \
		chmod 644 "$(DESTDIR)$(PKGCONFIGDIR)/$$name.pc"; \
	done
	$(Q)$(refresh_loader_cache)
	@echo "Installed pserver $(VERSION) under $(DESTDIR)$(PREFIX)"

uninstall:
	$(Q)rm -f "$(DESTDIR)$(BINDIR)/pserver" $(PUBLIC_HEADERS:include/%="$(DESTDIR)$(INCLUDEDIR)/%") \
		$(foreach name,$(LIBRARY_NAMES),"$(DESTDIR)$(PKGCONFIGDIR)/$(name).pc" \
			$(foreach suffix,a so so.$(ABI_VERSION) so.$(VERSION),"$(DESTDIR)$(LIBDIR)/lib$(name).$(suffix)"))
	$(Q)$(refresh_loader_cache)
	@echo "Removed pserver from $(DESTDIR)$(PREFIX)"
