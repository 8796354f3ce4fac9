import sys


def install() -> None:
    """Make `import xma`, and its submodules, resolve to this package. Call it before anything imports `xma`."""
    ours = sys.modules["xma_rs"]
    if sys.modules.get("xma", ours) is not ours:
        raise RuntimeError("xma_rs.install: another `xma` has been imported already; call install() before that")
    for name, module in list(sys.modules.items()):
        package, dot, rest = name.partition(".")
        if package == "xma_rs":
            sys.modules[f"xma{dot}{rest}"] = module
