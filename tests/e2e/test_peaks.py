"""A record's peak memory is the kernel's, however short it was, and leaves the page cache out."""

from tests.support.client import fork, output, succeeded

SPIKE = "python3 -c \"b'x' * (300 << 20)\""
CACHE = "dd if=/dev/zero of=/tmp/cached bs=1M count=400 status=none"


def peak_mb(client, sandbox):
    record = succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))
    return record["peakMemoryBytes"] >> 20


def test_a_short_peak_is_kept_across_a_pause_to_disk_and_is_not_a_forks(client):
    sandbox = client.create(memory_mb=1024)
    output(sandbox, SPIKE)
    client.cycle(sandbox)
    (child,) = fork(sandbox)
    assert 295 < peak_mb(client, sandbox) < 350
    assert peak_mb(client, child) < 50
    output(child, SPIKE)
    child.kill()
    assert 295 < peak_mb(client, child) < 350


def test_the_page_cache_neither_counts_nor_hides_a_peak(client):
    cache_first, spike_first = client.create(memory_mb=512), client.create(memory_mb=512)
    output(cache_first, CACHE)
    assert peak_mb(client, cache_first) < 200
    output(cache_first, SPIKE)
    output(spike_first, f"{SPIKE}; {CACHE}")
    assert min(peak_mb(client, cache_first), peak_mb(client, spike_first)) > 280
