/* LMDB has no checksums and trusts its file: one wrong bit in a page header or in its list of free pages
 * makes a later commit crash, or overwrite pages that are in use. It has no check of its own either. */
#pragma once

enum audit_result { AUDIT_SOUND, AUDIT_UNSOUND, AUDIT_CUT_SHORT };

/* Checks the pages of the trees and the free list of a file that LMDB has opened, but no value. */
enum audit_result audit_lmdb_file(int fd);
