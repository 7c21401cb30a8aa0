// Children, and the streams that carry their input and output.
#include "agent.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>

// A child that keeps a pipe open delays the exit only this long: enough for `> >(tee log)`.
// Time spent waiting for the reader does not count, for this many more bytes.
enum { LINGER_MS = 250, LINGER_BYTES = 1 << 20 };
enum { REMEMBER_MS = 30000, REMEMBER_CUT_MS = 3600000, MAX_REMEMBERED = 1024 };
// Cut jobs share MAX_KEPT. Past it a writer waits for its reader, but only so long: nobody comes
// back for a daemon's output, and the daemon must go on.
enum { MAX_KEPT = 16 << 20, ALWAYS_KEPT = 64 << 10, AWAIT_READER_MS = 60000 };
// More than the kernel holds between the two sides of a terminal.
enum { TERMINAL_BACKLOG = 128 << 10 };

// A FINISHING job has only kept output, and its exit, left to send.
enum stage { STARTING, RUNNING, DRAINING, FINISHING, ENDED };
enum slot { REPORT, INPUT_SLOT, OUTPUT_SLOT, SLOTS = OUTPUT_SLOT + 2 };

struct job {
    struct job *next;
    struct child child;
    enum stage stage;
    uint32_t stream, flags, credit, input_done;  // stream 0: nobody listens
    bool muted, held_up, input_ending, reaped, timed_out;
    int status;
    size_t backlog[2];  // output that was written before the exit and is still unread
    ssize_t linger_bytes;
    int64_t due;        // of the time limit, the linger or the memory of the exit; 0 for never
    struct buffer input;
    struct kept kept;
    bool exit_undelivered;
    bool is_cut;            // the host ended its stream, so its output is for the next reader
    int64_t awaited_until;  // when a cut job's writer stops waiting for that reader; 0 if it never does
    uint64_t dropped;       // bytes of a cut job that did not fit
    uint64_t missed;        // bytes before those that are kept, which no client got
    char *note;
    ssize_t poll_index;
};

static struct job *jobs;
static size_t kept_for_cut_jobs;
// A container's clock runs on while it is frozen. That time counts against no command.
static int64_t held_at, held_for;

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return held_at ? held_at : now.tv_sec * 1000 + now.tv_nsec / 1000000 - held_for;
}

static void hold_clock(bool held) {
    int64_t before = now_ms();
    held_at = held ? before : 0;
    held_for += now_ms() - before;
}

static void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

static void send_pair(uint32_t stream, enum frame_type type, uint32_t first, uint32_t second) {
    if (stream) channel_send(stream, type, (uint32_t[]){first, second}, 8);
}

static bool is_heard(const struct job *job) { return job->stream && !job->muted; }

static bool keeps_output(const struct job *job) { return (job->flags & (PACE | IS_HELPER)) == PACE; }

static uint32_t first_credit(uint32_t flags) { return flags & PACE ? SMALL_WINDOW : WINDOW; }

static void close_input(struct job *job) {
    close_fd(&job->child.input);
    free(job->input.data);
    job->input = (struct buffer){0};
}

static void refuse_input(struct job *job) {
    close_input(job);
    if (job->stream) channel_send(job->stream, INPUT_CLOSED, NULL, 0);
}

static size_t write_input(struct job *job, const char *data, size_t size) {
    ssize_t count = write(job->child.input, data, size);
    if (count < 0) {
        if (errno != EAGAIN) refuse_input(job);
        return 0;
    }
    job->input_done += count;
    if (job->stream && job->input_done >= WINDOW / 4) {
        channel_send(job->stream, CREDIT, &job->input_done, 4);
        job->input_done = 0;
    }
    return count;
}

static void add_input(struct job *job, const char *data, size_t size) {
    if (job->child.input < 0) return refuse_input(job);
    size_t done = buffer_size(&job->input) ? 0 : write_input(job, data, size);
    if (job->child.input >= 0) buffer_add(&job->input, data + done, size - done);
}

static void flush_input(struct job *job) {
    if (buffer_size(&job->input))
        buffer_drop(&job->input, write_input(job, buffer_front(&job->input), buffer_size(&job->input)));
    if (job->input_ending && !buffer_size(&job->input)) close_input(job);
}

static bool may_send(const struct job *job) { return job->credit && channel_has_room(); }

static void send_kept(struct job *job) {
    while (is_heard(job) && kept_has_unsent(&job->kept) && may_send(job))
        job->credit -= kept_send(&job->kept, job->stream, job->credit);
}

static bool is_overfull(const struct job *job) {
    return job->is_cut && kept_for_cut_jobs > MAX_KEPT && buffer_size(&job->kept.pieces) > ALWAYS_KEPT;
}

static bool waits_for_reader(const struct job *job) {
    return is_overfull(job) && job->awaited_until &&
           (now_ms() < job->awaited_until || !channel_is_connected());
}

static bool may_read(const struct job *job) {
    if (job->stage == STARTING) return false;
    if (job->stage >= FINISHING) return true;  // what its children write is discarded
    return is_heard(job) ? may_send(job) && !kept_has_unsent(&job->kept) : !waits_for_reader(job);
}

static ssize_t discard(int fd) {
    static char discarded[64 << 10];
    return read(fd, discarded, sizeof discarded);
}

static ssize_t read_while_cut(struct job *job, int which, int fd) {
    bool was_overfull = is_overfull(job);
    ssize_t count = job->dropped ? discard(fd) : kept_read(&job->kept, which, fd, ALWAYS_KEPT);
    if (count > 0 && job->dropped) {
        job->dropped += count;
    } else if (count > 0 && was_overfull) {
        job->dropped = job->kept.end - job->kept.front;
        kept_for_cut_jobs -= buffer_size(&job->kept.pieces) - count - sizeof(uint32_t);
        kept_clear(&job->kept);
    }
    return count;
}

static void read_output(struct job *job, int which) {
    int fd = job->child.output[which];
    if (fd < 0 || !may_read(job)) return;
    ssize_t count;
    size_t limit = job->credit < MAX_CHUNK ? job->credit : MAX_CHUNK;
    if (job->stage >= FINISHING) {
        count = discard(fd);
    } else if (!is_heard(job)) {
        count = job->is_cut ? read_while_cut(job, which, fd) : discard(fd);
    } else if (keeps_output(job)) {
        if ((count = kept_read(&job->kept, which, fd, limit)) > 0) send_kept(job);
    } else if ((count = channel_send_from(job->stream, STDOUT + which, fd, limit)) > 0) {
        job->credit -= count;
    }
    size_t *backlog = &job->backlog[which];
    if (count > 0 && !*backlog) job->linger_bytes -= count;
    *backlog = count > 0 && (size_t)count < *backlog ? *backlog - count : 0;
    if (count == 0 || (count < 0 && errno != EAGAIN)) close_fd(&job->child.output[which]);
}

static void begin_draining(struct job *job) {
    job->stage = DRAINING;
    job->linger_bytes = LINGER_BYTES;
    job->due = now_ms() + LINGER_MS;
    for (int which = 0; which < 2; which++) {
        int fd = job->child.output[which], unread = TERMINAL_BACKLOG;
        if (fd < 0) continue;
        if (!(job->flags & WITH_TERMINAL)) ioctl(fd, FIONREAD, &unread);
        job->backlog[which] = unread;
    }
}

static void remember_exit(struct job *job) {
    job->due = now_ms() + (job->is_cut || job->exit_undelivered ? REMEMBER_CUT_MS : REMEMBER_MS);
}

static void end(struct job *job) {
    close_input(job);
    job->stage = ENDED;
    job->exit_undelivered = is_heard(job) && keeps_output(job);
    job->stream = 0;
    remember_exit(job);
    free(job->note);
    job->note = NULL;
}

static void send_started(uint32_t stream, const struct job *job, bool has_window) {
    uint32_t own = (has_window && job->flags & PACE ? IS_PACED : 0) | (job->is_cut ? WAS_CUT : 0);
    send_pair(stream, STARTED, job->child.pid, job->flags | own);
}

// The child closes its report pipe by starting, or writes why it could not.
static void read_report(struct job *job) {
    uint32_t report[2];
    ssize_t count = read(job->child.report, report, sizeof report);
    if (count < 0 && errno == EAGAIN) return;
    close_fd(&job->child.report);
    if (count == sizeof report) {
        send_pair(job->stream, FAILED, report[0], report[1]);
        job->stream = 0;
        job->is_cut = false;
        job->flags |= IS_HELPER;  // nobody may list it or attach to it
    } else {
        send_started(job->stream, job, true);
    }
    job->stage = RUNNING;
}

static void start(uint32_t stream, struct cursor payload) {
    struct spawn_request request;
    request.flags = take_u32(&payload);
    uint64_t timeout_ms = take_u64(&payload);
    if (timeout_ms > INT64_MAX / 2) timeout_ms = 0;  // as good as none, and would overflow
    request.rows = take_u32(&payload);
    request.columns = take_u32(&payload);
    request.user = take_text(&payload);
    char *note = take_text(&payload);
    request.rest = payload;
    struct child child;
    if (!spawn(&request, &child)) return send_pair(stream, FAILED, FAILED_SPAWN, errno);
    struct job *job = malloc(sizeof *job);
    if (!job) die("malloc");
    *job = (struct job){
        .next = jobs, .child = child, .stream = stream, .flags = request.flags,
        .credit = first_credit(request.flags),
        .due = timeout_ms ? now_ms() + (int64_t)timeout_ms : 0, .note = strdup(note), .poll_index = -1,
    };
    jobs = job;
}

static struct job *find_command(pid_t pid) {
    struct job *job = jobs;
    while (job && (job->child.pid != pid || job->flags & IS_HELPER)) job = job->next;
    return job;
}

bool jobs_await_reader(pid_t pid) {
    struct job *job = find_command(pid);
    return job && (job->is_cut || job->exit_undelivered);
}

static void set_muted(struct job *job, bool muted) {
    job->muted = muted;
    if (muted && !job->is_cut) kept_clear(&job->kept);
    if (muted || !job->is_cut) return;
    if (job->flags & PACE) channel_send(job->stream, TAKEN_UP, &(uint64_t){job->missed + job->dropped}, 8);
    kept_rewind(&job->kept);
    job->is_cut = false;
    job->awaited_until = job->dropped = job->missed = 0;
}

static void attach(uint32_t stream, struct cursor payload) {
    struct job *job = find_command(take_u32(&payload));
    uint32_t flags = take_u32(&payload);
    if (!job || job->stream) return send_pair(stream, FAILED, FAILED_NO_PROCESS, ESRCH);
    if (job->stage == ENDED && (!job->is_cut || flags & QUIET)) {
        send_started(stream, job, false);
        return send_pair(stream, EXIT, job->status, job->timed_out);
    }
    if (job->stage == ENDED) job->stage = FINISHING;
    job->flags = (job->flags & ~PACE) | (flags & PACE);
    if (job->stage != STARTING) send_started(stream, job, true);
    job->stream = stream;
    job->credit = first_credit(flags);
    job->input_done = 0;
    if (!job->is_cut) kept_rewind(&job->kept);
    set_muted(job, flags & QUIET);
    if (job->child.input < 0) refuse_input(job);
}

static void cut(struct job *job) {
    job->is_cut |= keeps_output(job) && (is_heard(job) || job->exit_undelivered);
    job->exit_undelivered = false;
    job->stream = 0;
}

static void await_reader(struct job *job) {
    if (job->is_cut) job->awaited_until = now_ms() + AWAIT_READER_MS;
}

static void note_delivery(struct cursor payload) {
    pid_t pid = take_u32(&payload);
    enum delivery delivery = take_u32(&payload);
    if (!pid) {  // from a server that does not know which streams the last one had
        for (struct job *job = jobs; job; job = job->next) await_reader(job);
        return;
    }
    struct job *job = find_command(pid);
    if (!job) return;
    uint64_t position = take_u64(&payload);
    kept_drop_until(&job->kept, position);
    if (delivery == CUT) {
        // An exit that was on its way to a client is worth remembering for longer.
        job->exit_undelivered |= job->stage == ENDED;
        if (!job->is_cut) cut(job);
        await_reader(job);
        // What a node had passed on, but its gateway never got.
        if (job->is_cut && !job->dropped)
            job->missed = position < job->kept.front ? job->kept.front - position : 0;
    } else if (delivery == ALL && job->stage == ENDED) {
        job->exit_undelivered = job->is_cut = false;
        kept_clear(&job->kept);
    }
    if (job->stage == ENDED) remember_exit(job);
}

void jobs_handle(const struct header *header, struct cursor payload) {
    if (header->type == SPAWN) return start(header->stream, payload);
    if (header->type == ATTACH) return attach(header->stream, payload);
    if (header->type == DELIVERED) return note_delivery(payload);
    if (header->type == HOLD) {
        hold_clock(take_u32(&payload));
        return send_pair(header->stream, EXIT, 0, 0);
    }
    struct job *job = jobs;
    while (job && job->stream != header->stream) job = job->next;
    if (!job || !header->stream) return;  // it ended while this frame was on its way
    switch (header->type) {
    case INPUT:
        return add_input(job, payload.at, header->length);
    case INPUT_END:
        job->input_ending = true;
        return flush_input(job);
    case CREDIT:
        job->credit += take_u32(&payload);
        return;
    case MUTE:
        return set_muted(job, take_u32(&payload));
    case SIGNAL:
        if (!job->reaped) kill(job->child.pid, take_u32(&payload));
        return;
    case RESIZE: {
        struct winsize size = {.ws_row = take_u32(&payload)};
        size.ws_col = take_u32(&payload);
        ioctl(job->child.input, TIOCSWINSZ, &size);
    }
    }
}

void jobs_drop_streams(void) {
    hold_clock(false);
    for (struct job *job = jobs; job; job = job->next) {
        cut(job);
        if (job->awaited_until) await_reader(job);
        // Not SIGKILL: a helper that writes a file removes its draft, or finishes the file.
        if (job->flags & IS_HELPER && !job->reaped) kill(job->child.pid, SIGTERM);
    }
}

void jobs_reap(void) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (struct job *job = jobs; job; job = job->next) {
            if (job->child.pid != pid || job->reaped) continue;
            job->reaped = true;
            job->status = status;
            break;
        }
    }
}

static bool has_output(const struct job *job) {
    return job->child.output[0] >= 0 || job->child.output[1] >= 0;
}

// Says whether all of the process's own output has been read.
static bool drain(struct job *job, int64_t now) {
    for (int which = 0; which < 2; which++)
        if (job->backlog[which]) read_output(job, which);
    bool was_held_up = job->held_up;
    job->held_up = !may_read(job);
    if ((was_held_up || job->held_up) && job->linger_bytes > 0) job->due = now + LINGER_MS;
    return !job->backlog[0] && !job->backlog[1] && (!has_output(job) || now >= job->due);
}

static void advance(struct job *job, int64_t now) {
    if (job->stage <= RUNNING && !job->reaped && job->due && now >= job->due) {
        kill(job->child.pid, SIGKILL);
        job->timed_out = true;
        job->due = 0;
    }
    if (job->stage == RUNNING && job->reaped) begin_draining(job);
    send_kept(job);
    if (job->stage == DRAINING && drain(job, now)) job->stage = FINISHING;
    if (job->stage != FINISHING || (is_heard(job) && kept_has_unsent(&job->kept))) return;
    send_pair(job->stream, EXIT, job->status, job->timed_out);
    end(job);
}

// An ended job stays while its children hold its pipes, so that they can go on writing.
static bool is_finished(const struct job *job, int64_t now, size_t newer_ended) {
    bool is_old = now >= job->due && channel_is_connected();
    return job->stage == ENDED && !has_output(job) &&
           (job->flags & IS_HELPER || is_old || (newer_ended >= MAX_REMEMBERED && !job->is_cut));
}

static void wake_by(int *timeout_ms, int64_t wait) {
    if (wait > INT_MAX) wait = INT_MAX;
    if (*timeout_ms < 0 || wait < *timeout_ms) *timeout_ms = wait;
}

void jobs_watch(struct buffer *pollfds, int *timeout_ms) {
    int64_t now = now_ms();
    size_t ended = kept_for_cut_jobs = 0;
    for (struct job *job = jobs; job; job = job->next)
        if (job->is_cut) kept_for_cut_jobs += buffer_size(&job->kept.pieces);
    for (struct job **link = &jobs, *job; (job = *link);) {
        advance(job, now);
        if (is_finished(job, now, ended)) {
            *link = job->next;
            kept_clear(&job->kept);
            free(job);
            continue;
        }
        link = &job->next;
        ended += job->stage == ENDED;
        job->poll_index = -1;
        if (job->stage == ENDED && !has_output(job)) continue;
        bool readable = may_read(job);
        if (readable && (job->backlog[0] || job->backlog[1])) wake_by(timeout_ms, 0);
        if (job->stage != ENDED && job->due > now) wake_by(timeout_ms, job->due - now);
        if (!readable && job->awaited_until > now) wake_by(timeout_ms, job->awaited_until - now);
        struct pollfd slots[SLOTS] = {
            {job->child.report, POLLIN, 0},
            {buffer_size(&job->input) ? job->child.input : -1, POLLOUT, 0},
            {readable ? job->child.output[0] : -1, POLLIN, 0},
            {readable ? job->child.output[1] : -1, POLLIN, 0},
        };
        job->poll_index = buffer_size(pollfds) / sizeof *slots;
        buffer_add(pollfds, slots, sizeof slots);
    }
}

void jobs_serve(const struct pollfd *pollfds) {
    for (struct job *job = jobs; job; job = job->next) {
        if (job->poll_index < 0) continue;
        const struct pollfd *slots = pollfds + job->poll_index;
        if (slots[REPORT].revents) read_report(job);
        if (slots[INPUT_SLOT].revents & POLLHUP) refuse_input(job);
        else if (slots[INPUT_SLOT].revents) flush_input(job);
        for (int which = 0; which < 2; which++)
            if (slots[OUTPUT_SLOT + which].revents) read_output(job, which);
    }
}

void jobs_shrink(void) {
    for (struct job *job = jobs; job; job = job->next)
        if (job->kept.pieces.data) buffer_shrink(&job->kept.pieces);
}

// Runs in a helper, on its copy of the list.
void jobs_describe(void) {
    struct buffer record = {0};
    for (struct job *job = jobs; job; job = job->next) {
        if (job->flags & IS_HELPER || job->reaped || !job->note) continue;
        put_u32(&record, job->child.pid);
        put_text(&record, job->note);
        emit(&record);
    }
}
