/* A store's folder: its lock, and the file that says which store it is. LMDB would share the folder with a
 * second server, and take a lost or emptied data file for a new store. */
#pragma once

#include <limits.h>

#include "common/id.h"

#define STORE_FORMAT_VERSION 1
#define DATA_FILE "data.mdb"
/* A store is made under this name, and renamed once its identity is on disk. */
#define NEW_DATA_FILE "data.mdb.new"

#define DAMAGE_ADVICE "Put the folder back from a backup, or move it away to start over"

struct folder {
    char path[PATH_MAX]; /* absolute */
    int fd, lock;
    int data;    /* the data file, held so that it can be told from another of its name */
    bool is_new; /* it has no store yet, and `id` is a fresh one */
    struct id id;
};

/* With `may_create`, a missing last component is made, and a folder with no store is new. Otherwise both are
 * PS_NOT_FOUND. folder_close follows in any case. */
ps_status folder_open(const char *path, bool may_create, struct folder *folder, ps_error *err);
/* Makes a finished NEW_DATA_FILE the store. */
ps_status folder_publish(struct folder *folder, ps_error *err);
void folder_close(struct folder *folder);
