// Sets up one end of the guest's link, from the arguments address, netmask, mtu, peer and peer_mac.
#include "vm.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>

static int ask_kernel(unsigned request, void *data) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0), result = ioctl(fd, request, data);
    close(fd);
    return result;
}

static struct ifreq about(const char *name) {
    struct ifreq request = {0};
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    return request;
}

static void set_address(struct sockaddr *field, const char *address) {
    struct sockaddr_in parsed = {.sin_family = AF_INET, .sin_addr = {inet_addr(address)}};
    memcpy(field, &parsed, sizeof parsed);
}

static void set_mac(struct sockaddr *field, const char *mac) {
    field->sa_family = ARPHRD_ETHER;
    for (int i = 0; i < 6; i++) field->sa_data[i] = strtol(mac + 3 * i, NULL, 16);
}

void bring_up(const char *name) {
    struct ifreq request = about(name);
    must(ask_kernel(SIOCGIFFLAGS, &request), "find the link %s", name);
    request.ifr_flags |= IFF_UP;
    must(ask_kernel(SIOCSIFFLAGS, &request), "bring up %s", name);
}

int set_mtu(const char *name, int mtu) {
    struct ifreq request = about(name);
    request.ifr_mtu = mtu;
    return ask_kernel(SIOCSIFMTU, &request);
}

void configure_link(const char *name) {
    struct ifreq request = about(name);
    set_mac(&request.ifr_hwaddr, needed("mac"));
    must(ask_kernel(SIOCSIFHWADDR, &request), "set the MAC of %s", name);
    must(set_mtu(name, atoi(needed("mtu"))), "set the MTU of %s", name);
    set_address(&request.ifr_addr, needed("address"));
    must(ask_kernel(SIOCSIFADDR, &request), "set the address of %s", name);
    set_address(&request.ifr_netmask, needed("netmask"));
    must(ask_kernel(SIOCSIFNETMASK, &request), "set the netmask of %s", name);
    bring_up(name);
    // A permanent neighbour needs no ARP, and does not count towards the host's limit of 1,024.
    struct arpreq neighbour = {.arp_flags = ATF_PERM | ATF_COM};
    set_address(&neighbour.arp_pa, needed("peer"));
    set_mac(&neighbour.arp_ha, needed("peer_mac"));
    memcpy(neighbour.arp_dev, request.ifr_name, IFNAMSIZ);
    must(ask_kernel(SIOCSARP, &neighbour), "add the neighbour of %s", name);
}

void add_default_route(void) {
    struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY};
    set_address(&route.rt_dst, "0.0.0.0");
    set_address(&route.rt_genmask, "0.0.0.0");
    set_address(&route.rt_gateway, needed("peer"));
    must(ask_kernel(SIOCADDRT, &route), "add the default route");
}
