"""One field on two to four ranks, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from atca import export
from harness import assert_agrees, blast
from stage_models import conserving_model, random_model

pytestmark = pytest.mark.full


def start(atca, count, *words, **env):
    """Starts the ranks as a cluster's scheduler would, so that no launcher stops one when another fails."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo"}
    options = {"cwd": atca.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen([sys.executable, *words], env=atca.environment(RANK=rank, **meeting, **env), **options)
        for rank in range(count)
    ]


def ends(ranks, seconds):
    """Each rank's exit status and its stderr."""
    try:
        messages = [rank.communicate(timeout=seconds)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], messages


@pytest.mark.parametrize(("count", "device"), [(3, "cpu"), (4, "cpu"), (2, "cuda")])
def test_ranks_give_the_whole_fields_depths_and_result(atca, count, device):
    for axes in 1, 2, 3:
        random_model(atca.folder / f"{axes}.safetensors", 1, [8] * axes, [4] * axes, 2)
    conserving_model(atca, [[1, 0]])
    script = Path(__file__).with_name("split_fields.py")
    codes, messages = ends(start(atca, count, script, device, ATCA_STANDIN_DEVICES=2), 300)
    assert codes == [0] * count, "\n".join(messages)


def command(model, *flags):
    return ["-m", "atca.distributed", model, "in.npy", "-o", "frames", "--device=cpu", *flags]


def test_one_command_rolls_out_a_file_under_torchrun(atca):
    whole = atca.run("euler", atca.save("in.npy", blast(160, 48)), "--rollout=4")["prediction"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [*torchrun, "--nproc-per-node=2", *command("euler", "--rollout=4", "--every=2", "--json")]
    records = subprocess.check_output(words, cwd=atca.folder, text=True).splitlines()
    assert sorted(os.listdir(atca.folder / "frames")) == ["frame_000002.npy", "frame_000004.npy"]
    for record, expected in zip(map(json.loads, records), [whole[:, 1], whole[:, 3]], strict=True):
        assert_agrees(np.load(atca.folder / record["output"]), expected, 1e-5)
        assert len(record["shares"]) == 2 and record["sent_bytes"] > 0


def test_a_rank_that_dies_stops_the_other_and_the_frames_so_far_are_whole(atca):
    whole = atca.run("euler", atca.save("in.npy", blast(160, 48)), "--rollout=2")["prediction"]
    ranks = start(atca, 2, *command("euler", "--rollout=100000"))
    while not (atca.folder / "frames/frame_000002.npy").exists():
        assert ranks[0].poll() is None
        time.sleep(0.01)
    ranks[1].kill()
    codes, messages = ends(ranks, 60)
    assert codes[0] == 1 and "error: " in messages[0]
    frames = [np.load(path) for path in sorted((atca.folder / "frames").glob("frame_*"))]
    assert_agrees(frames[1], whole[:, 1], 1e-5)
    assert all((frame[:, 0] > 0).all() for frame in frames)


def test_a_rank_that_overflows_stops_the_other_with_its_message(atca):
    layer = nn.Conv1d(1, 1, 1, bias=False)
    layer.weight.data[:] = 1e10
    export(layer, layer.weight.new_ones(1, 1, 8), atca.folder / "m.safetensors", dt=1)
    atca.save("in.npy", np.float32([[[0] * 63 + [1]]]))
    codes, messages = ends(start(atca, 2, *command("m.safetensors", "--rollout=9")), 60)
    assert codes == [1, 1]
    assert all("error: at frame 4, on rank 1," in message and "not finite" in message for message in messages)
    assert len(os.listdir(atca.folder / "frames")) == 3
