"""What the check runs, with the most valuable results first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    stage: str
    seconds: int
    """The command's own limit. It is generous, since it only stops one command from taking the others' time."""
    line: str
    rehearsal: str | None = None
    """A like command at a size that the stand-in driver can run."""
    keeps_journal: bool = False
    """It takes `--journal`, and appends each of its checks there as it ends."""
    preparation: str | None = None
    """Runs first, with no limit of its own, and leaves the command's solved test set in the cache."""


def _sanitizer(tool: str, seconds: int, flags: str, rehearsed_case: str) -> Command:
    prefix = f"compute-sanitizer --tool {tool} --target-processes all --error-exitcode 9 --log-file {tool}.log"
    # The sanitizer needs a GPU. The stand-in checks bounds and races itself, so a rehearsal leaves it out.
    rehearsal = f"atca selftest --brief --precision f16 --only {rehearsed_case}"
    return Command(tool, seconds, f"{prefix} atca selftest --brief {flags}".rstrip(), rehearsal, keeps_journal=True)


_PAPER = "atca bench synthetic-paper --uniform 4 --tune --rounds 9"
_SMALL = "atca bench synthetic-small --coupled --halo 2,4 --tune --rounds 50"
_FLOW = "atca bench navier-stokes --budget 0.375,0.75,1 --uniform 4 --tune --rounds 30"
_TINY = "atca bench burgers --samples 2 --rounds 1 --uniform 2 --budget 1"
_SOLVE_2D = "atca bench euler --grid 1024 --pairs 4 --batch 1 --rounds 1"
_SOLVE_3D = "atca bench euler-3d --grid 128 --pairs 2 --batch 1 --rounds 1"
_TENSORS = "python3 -m atca.gpu_check.tensors"
_PEERS = "python3 -m atca.peers"
_TINY_PEERS = "--rehearse --rounds 1 --peers graphs"

COMMANDS = [
    # No figure means anything unless the kernels are right.
    Command("selftest", 60, "atca selftest", "atca selftest --only 'conv 1D'", keeps_journal=True),
    Command("bench", 40, f"{_PAPER} --batch 16 --budget 1,2", f"{_TINY} --batch 2"),
    # In f16 every convolution of burgers is staged, so the rehearsal needs f32 to have block shapes to tune.
    Command(
        "bench", 30, f"{_PAPER} --batch 1 --budget 1,2", f"{_TINY} --batch 1 --ablation --tune --precision f16,f32"
    ),
    Command(
        "bench", 45, "atca bench euler --grid 1024 --batch 1,4 --pairs 4 --tune --rounds 30", preparation=_SOLVE_2D
    ),
    Command("peers", 80, f"{_PEERS} euler --grid 1024 --batch 4 --pairs 4 --peers graphs", preparation=_SOLVE_2D),
    Command("tensors", 60, _TENSORS, f"{_TENSORS} --rehearse", keeps_journal=True),
    Command("profile", 20, "atca profile synthetic-paper --batch 16 --rounds 9", "atca profile burgers --rounds 1"),
    _sanitizer("memcheck", 60, "", "denoiser"),
    _sanitizer("racecheck", 90, "--precision f16", "pool"),
    Command("peers", 60, f"{_PEERS} layers --batch 16 --peers graphs", f"{_PEERS} layers {_TINY_PEERS}"),
    Command("peers", 70, f"{_PEERS} synthetic-paper --batch 16 --halo 4 --peers eager,graphs"),
    Command("bench", 40, f"{_FLOW} --batch 1,16,256"),
    Command("bench", 60, "atca bench euler-3d --grid 128 --pairs 2 --tune --rounds 9", preparation=_SOLVE_3D),
    Command("peers", 90, f"{_PEERS} euler-3d --grid 128 --pairs 2 --peers graphs", preparation=_SOLVE_3D),
    Command(
        "peers",
        60,
        f"{_PEERS} layers --epilogue --batch 16 --peers graphs",
        f"{_PEERS} layers --epilogue {_TINY_PEERS}",
    ),
    Command("bench", 30, "atca bench synthetic-3d --grid 128 --uniform 1 --budget 0.1,1 --batch 1 --rounds 9"),
    Command("bench", 20, f"{_SMALL} --batch 16"),
    Command("bench", 20, f"{_SMALL} --batch 1"),
    Command("profile", 20, "atca profile synthetic-paper --batch 1 --rounds 9"),
    Command("bench", 40, f"{_PAPER} --batch 16 --budget 1 --ablation"),
    Command("bench", 30, f"{_PAPER} --batch 1 --budget 1 --ablation"),
    Command("bench", 40, f"{_PAPER} --batch 16 --budget 1,2 --halo 2,4"),
    Command("bench", 30, f"{_PAPER} --batch 1 --budget 1,2 --halo 2,4"),
    Command("bench", 30, "atca bench burgers --batch 1,16,1024 --precision f16,bf16,f32 --rounds 50"),
    Command("bench", 20, "atca bench burgers-recurrent --batch 1,256 --uniform 4,8 --tolerance 0.01 --rounds 50"),
    Command("peers", 60, f"{_PEERS} synthetic-paper --batch 1 --halo 4 --peers eager,graphs"),
    Command("peers", 60, f"{_PEERS} layers --batch 1 --peers graphs"),
    Command(
        "peers",
        60,
        f"{_PEERS} synthetic-small --batch 1,16 --halo 4 --peers eager,graphs",
        f"{_PEERS} --grid 32 --halo 4 {_TINY_PEERS}",
    ),
    Command(
        "peers",
        240,
        f"{_PEERS} models --only scot avit transolver --size large --peers eager,graphs",
        f"{_PEERS} models --only narrow-unet --size small {_TINY_PEERS}",
    ),
    # These use torch.compile, which takes longest.
    Command("peers", 90, f"{_PEERS} fno --batch 1,16", f"{_PEERS} fno --grid 32 {_TINY_PEERS}"),
    Command("peers", 240, f"{_PEERS} euler --grid 1024 --batch 4 --pairs 4 --peers compile", preparation=_SOLVE_2D),
    Command("peers", 240, f"{_PEERS} synthetic-paper --batch 16 --peers compile"),
    Command("peers", 240, f"{_PEERS} synthetic-paper --batch 1 --peers compile"),
]

STAGES = list(dict.fromkeys(command.stage for command in COMMANDS))
