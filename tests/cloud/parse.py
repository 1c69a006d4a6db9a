"""Usage: parse.py gcloud|az|aws CALLS

Has one cloud's command parse each of its calls in the stand-in's log, without running any. Run it with that command's
own Python, in a namespace without a network.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

Parser = Callable[[list[str]], object]


def gcloud() -> Parser:
    os.environ["CLOUDSDK_CORE_CHECK_GCE_METADATA"] = "false"
    library = Path(shutil.which("gcloud") or sys.exit("gcloud is not installed")).resolve().parent.parent / "lib"
    sys.path[:0] = [str(library / "third_party"), str(library)]
    from googlecloudsdk import gcloud_main

    return gcloud_main.CreateCLI([]).top_element._parser.parse_args


def az() -> Parser:
    os.environ["AZURE_CORE_COLLECT_TELEMETRY"] = "false"
    from azure.cli.core import get_default_cli, parser, util

    # On its first run, az would ask Microsoft for its newest version.
    util.handle_version_update = lambda: None

    class Parsed(BaseException):
        pass

    parse = parser.AzCliCommandParser.parse_args

    def stop_after_parsing(self: object, arguments: list[str]) -> None:
        parse(self, arguments)
        raise Parsed

    def check(arguments: list[str]) -> None:
        try:
            sys.exit(get_default_cli().invoke(arguments) or "az ran the command")
        except Parsed:
            pass

    parser.AzCliCommandParser.parse_args = stop_after_parsing
    return check


def aws() -> Parser:
    os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_EC2_METADATA_DISABLED="true")
    from awscli import clidriver
    from botocore import client

    # By then the arguments have also been checked against the service's model.
    def stop_before_sending(*_: object) -> None:
        raise Parsed

    class Parsed(BaseException):
        pass

    def check(arguments: list[str]) -> None:
        try:
            # A transfer has threads of its own, and an option for the same.
            sys.exit(driver.main(arguments + ["--dryrun"] * (arguments[0] == "s3")))
        except Parsed:
            pass
        except SystemExit as status:
            if status.code:
                raise

    driver = clidriver.create_clidriver()
    client.BaseClient._make_request = stop_before_sending
    return check


def main(tool: str, log: str) -> None:
    parse = {"gcloud": gcloud, "az": az, "aws": aws}[tool]()
    calls = {tuple(line.split("\x1f")[:-1]) for line in Path(log).read_text().split("\n")}
    for call in sorted(call for call in calls if call[:1] == (tool,)):
        print(*call, flush=True)
        parse(list(call[1:]))
    print("all were parsed")


if __name__ == "__main__":
    main(*sys.argv[1:])
