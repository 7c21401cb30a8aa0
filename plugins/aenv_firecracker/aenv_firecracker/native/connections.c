// A copy's peers know nothing of it, so a process that waits for one would wait for ever.
#include "vm.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

static void request(int fd, int type, int flags, struct inet_diag_req_v2 body) {
    struct { struct nlmsghdr header; struct inet_diag_req_v2 body; } message = {{sizeof message, type, NLM_F_REQUEST | flags, 0, 0}, body};
    send(fd, &message, sizeof message, 0);
}

static bool is_inside(const struct inet_diag_msg *socket) {
    const uint32_t *peer = socket->id.idiag_dst;
    if (!memcmp(peer, socket->id.idiag_src, sizeof socket->id.idiag_src)) return true;
    if (socket->idiag_family == AF_INET) return ntohl(peer[0]) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_V4MAPPED(peer) ? ntohl(peer[3]) >> 24 == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(peer);
}

typedef void visitor(const struct inet_diag_msg *socket);

static void visit_family(int family, int lister, unsigned states, visitor *visit) {
    static char replies[8192] __attribute__((aligned(8)));
    struct inet_diag_req_v2 body = {.sdiag_family = family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = states};
    request(lister, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, body);
    for (ssize_t size; (size = recv(lister, replies, sizeof replies, MSG_DONTWAIT)) > 0;) {
        for (struct nlmsghdr *each = (struct nlmsghdr *)replies; NLMSG_OK(each, size); each = NLMSG_NEXT(each, size)) {
            if (each->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
            visit(NLMSG_DATA(each));
        }
    }
}

static void visit_sockets(unsigned states, visitor *visit) {
    int lister = socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);
    visit_family(AF_INET, lister, states, visit);
    visit_family(AF_INET6, lister, states, visit);
    close(lister);
}

static int aborter;

static void abort_if_outside(const struct inet_diag_msg *socket) {
    struct inet_diag_req_v2 body = {.sdiag_family = socket->idiag_family, .sdiag_protocol = IPPROTO_TCP, .id = socket->id};
    if (!is_inside(socket)) request(aborter, SOCK_DESTROY, 0, body);
}

void abort_outside_connections(void) {
    aborter = socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);
    visit_sockets(1 << TCP_ESTABLISHED | 1 << TCP_FIN_WAIT1 | 1 << TCP_FIN_WAIT2 | 1 << TCP_CLOSE_WAIT, abort_if_outside);
    close(aborter);
}

static bool found_outside;

static void note_outside(const struct inet_diag_msg *socket) { found_outside |= !is_inside(socket); }

bool has_outside_connections(void) {
    found_outside = false;
    visit_sockets(1 << TCP_ESTABLISHED, note_outside);
    return found_outside;
}
