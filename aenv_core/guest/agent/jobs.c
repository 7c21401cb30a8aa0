// Children, and the streams that carry their input and output.
#include "agent.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>

// A child that keeps a pipe open delays the exit only this long: enough for `> >(tee log)`.
// Time spent waiting for the reader does not count, for this many more bytes.
enum { LINGER_MS = 250, LINGER_BYTES = 1 << 20 };
enum { REMEMBER_MS = 30000, MAX_REMEMBERED = 1024 };
// More than the kernel holds between the two sides of a terminal.
enum { TERMINAL_BACKLOG = 128 << 10 };

enum stage { STARTING, RUNNING, DRAINING, ENDED };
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
    char *note;
    ssize_t poll_index;
};

static struct job *jobs;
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

static bool may_read(const struct job *job) {
    return job->stage != STARTING && (!is_heard(job) || (job->credit && channel_has_room()));
}

static void read_output(struct job *job, int which) {
    static char discarded[64 << 10];
    int fd = job->child.output[which];
    if (fd < 0 || !may_read(job)) return;
    ssize_t count;
    if (is_heard(job)) {
        size_t limit = job->credit < MAX_CHUNK ? job->credit : MAX_CHUNK;
        count = channel_send_from(job->stream, STDOUT + which, fd, limit);
        if (count > 0) job->credit -= count;
    } else {
        count = read(fd, discarded, sizeof discarded);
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

static void end(struct job *job) {
    close_input(job);
    job->stage = ENDED;
    job->stream = 0;
    job->due = now_ms() + REMEMBER_MS;
    free(job->note);
    job->note = NULL;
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
        job->flags |= IS_HELPER;  // nobody may list it or attach to it
    } else {
        send_pair(job->stream, STARTED, job->child.pid, job->flags);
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
        .next = jobs, .child = child, .stream = stream, .flags = request.flags, .credit = WINDOW,
        .due = timeout_ms ? now_ms() + (int64_t)timeout_ms : 0, .note = strdup(note), .poll_index = -1,
    };
    jobs = job;
}

static void attach(uint32_t stream, pid_t pid) {
    struct job *job = jobs;
    while (job && (job->child.pid != pid || job->flags & IS_HELPER)) job = job->next;
    if (!job || job->stream) return send_pair(stream, FAILED, FAILED_NO_PROCESS, ESRCH);
    if (job->stage != STARTING) send_pair(stream, STARTED, pid, job->flags);
    if (job->stage == ENDED) return send_pair(stream, EXIT, job->status, job->timed_out);
    job->stream = stream;
    job->credit = WINDOW;
    job->input_done = 0;
    job->muted = false;
    if (job->child.input < 0) refuse_input(job);
}

void jobs_handle(const struct header *header, struct cursor payload) {
    if (header->type == SPAWN) return start(header->stream, payload);
    if (header->type == ATTACH) return attach(header->stream, take_u32(&payload));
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
        job->muted = take_u32(&payload);
        return;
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
        job->stream = 0;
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

static void advance(struct job *job, int64_t now) {
    if (job->stage <= RUNNING && !job->reaped && job->due && now >= job->due) {
        kill(job->child.pid, SIGKILL);
        job->timed_out = true;
        job->due = 0;
    }
    if (job->stage == RUNNING && job->reaped) begin_draining(job);
    if (job->stage != DRAINING) return;
    for (int which = 0; which < 2; which++)
        if (job->backlog[which]) read_output(job, which);
    bool was_held_up = job->held_up;
    job->held_up = !may_read(job);
    if ((was_held_up || job->held_up) && job->linger_bytes > 0) job->due = now + LINGER_MS;
    if (job->backlog[0] || job->backlog[1] || (has_output(job) && now < job->due)) return;
    send_pair(job->stream, EXIT, job->status, job->timed_out);
    end(job);
}

// An ended job stays while its children hold its pipes, so that they can go on writing.
static bool is_finished(const struct job *job, int64_t now, size_t newer_ended) {
    return job->stage == ENDED && !has_output(job) &&
           (job->flags & IS_HELPER || now >= job->due || newer_ended >= MAX_REMEMBERED);
}

static void wake_by(int *timeout_ms, int64_t wait) {
    if (wait > INT_MAX) wait = INT_MAX;
    if (*timeout_ms < 0 || wait < *timeout_ms) *timeout_ms = wait;
}

void jobs_watch(struct buffer *pollfds, int *timeout_ms) {
    int64_t now = now_ms();
    size_t ended = 0;
    for (struct job **link = &jobs, *job; (job = *link);) {
        advance(job, now);
        if (is_finished(job, now, ended)) {
            *link = job->next;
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
