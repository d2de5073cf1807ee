from rankwatch.agent.collectors.links import LinkWatch
from rankwatch.schema.report import Link


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_rates_and_errors(tmp_path):
    port, card = "infiniband/mlx5_0/ports/1/", "net/eth0/"
    write(tmp_path, {port + "rate": "400 Gb/sec (4X NDR)", port + "counters/port_xmit_data": 100})
    write(tmp_path, {port + "counters/symbol_error": 5, port + "counters/link_downed": 1})
    write(
        tmp_path, {card + "operstate": "up", card + "device": "", card + "speed": -1, card + "statistics/rx_bytes": 7}
    )
    write(tmp_path, {"net/veth1/operstate": "up", "net/lo/operstate": "up", "net/eth1/operstate": "down"})
    watch = LinkWatch(tmp_path)
    watch.latest(0.0)
    write(tmp_path, {port + "counters/port_xmit_data": 600, port + "counters/symbol_error": 25})
    assert watch.latest(10.0) == (
        Link(
            name="mlx5_0/1",
            sent_bytes=2400,
            errors=26,
            speed_bytes_per_second=50e9,
            bytes_per_second=200,
            recent_errors=20,
        ),
        Link(name="eth0", received_bytes=7, bytes_per_second=0),
    )
