"""conda_create.py PREFIX SPEC...: installs conda-forge packages with py-rattler."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix, specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


asyncio.run(create(sys.argv[1], sys.argv[2:]))
