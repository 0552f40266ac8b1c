"""Tell the commands that cannot change a server's build. Any other command may."""

import re
from collections.abc import Sequence

from tqconf.recipes.launch_files.context import known_part
from tqconf.recipes.launch_files.wrappers import program_name

_WRITES_NO_FILE = re.compile(
    r"echo|printf|:|true|false|\[|test|wait|sleep|date|clear|ulimit|umask|[pef]?grep|p?kill|killall|pidof|ps|lsof|fuser"
    r"|which|type|whereis|ls|stat|file|ldd|head|tail|cat|wc|cut|tr|jq|seq|basename|dirname|realpath|readlink|pwd|df|du"
    r"|free|id|whoami|uname|hostname|nproc|printenv|logger|journalctl|nvidia-smi|mkdir|disown|break|continue"
)
_WRITES_ITS_OPERANDS = ("tee", "touch", "rm")
_HARMLESS_COMMAND = re.compile(
    r"(docker|podman) (container )?(rm|pull|stop|kill|ps|logs|login|inspect|info|images|network|volume)( .*)?"
    r"|(hf|huggingface-cli) (auth )?(download|login|whoami)( (?!.*-packages).*)?"
    r"|(curl|sort)(?!.* (-\w*[oO]|--output|--remote-name|-K|--config))( .*)?"
    r"|command -[vV] .*|trap(?!.* (DEBUG|RETURN|ERR)\b).*|env|exec",
    re.DOTALL,
)
_IN_A_SYSTEM_FOLDER = re.compile(r"((/usr)?/s?bin/)?[^/]+")
_HOLDS_NO_CODE = re.compile(r"/(dev/(?!shm/)|proc/|sys/).*|(.*[./])?(log|pid|out|err|txt|lock)")


def holds_no_code(path: str) -> bool:
    """Tell whether a file is a device, a log or the like, which no server loads."""
    return _HOLDS_NO_CODE.fullmatch(known_part(path, "?")) is not None


def only_handles_text(word: str) -> bool:
    """Tell whether a program starts no other, whatever its arguments name."""
    return bool(_WRITES_NO_FILE.fullmatch(program_name(word))) or program_name(word) in (*_WRITES_ITS_OPERANDS, "trap")


def is_harmless(words: Sequence[str]) -> bool:
    """Judge a command, apart from its redirections."""
    program, *arguments = [known_part(word, "?") for word in words]
    name = program_name(program)
    if not _IN_A_SYSTEM_FOLDER.fullmatch(program):  # ./test is a program of the user's own
        return False
    if name in _WRITES_ITS_OPERANDS:
        return all(holds_no_code(argument) for argument in arguments if not argument.startswith("-"))
    return bool(_WRITES_NO_FILE.fullmatch(name) or _HARMLESS_COMMAND.fullmatch(" ".join([name, *arguments])))
