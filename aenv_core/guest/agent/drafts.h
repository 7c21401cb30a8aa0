// drafts.c: a draft is a file that holds an upload until all of it has arrived. A helper has at
// most one, which goes when the helper fails or gets SIGTERM.
#pragma once
#include "agent.h"

#define DRAFT_FOLDER "/.aenv-uploads"

int open_draft(void);
const char *draft_beside(const char *path);
const char *draft_path(void);
void remove_draft(void);
void remove_stale_drafts(void);
void ignore_cancellation(void);

// write.c
void wait_for_writer(int fd);
