"""A worker's entry point, run by path in an interpreter that may not have ckptscope installed."""

import os
import sys


def _import_our_package() -> None:
    """By location: putting its parent on `sys.path` would shadow the user's packages with ours."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    import importlib.util

    spec = importlib.util.spec_from_file_location("ckptscope", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    sys.modules["ckptscope"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    if tuple(sys.version_info) < (3, 10):
        sys.exit("ckptscope's worker needs Python 3.10 or newer")
    _import_our_package()
    if sys.argv[1:2] == ["--fork-for"]:
        from ckptscope.worker.forking import fork_workers

        fork_workers(client=int(sys.argv[2]))
        del sys.argv[1:]
    from ckptscope.worker.serving import serve

    serve()
