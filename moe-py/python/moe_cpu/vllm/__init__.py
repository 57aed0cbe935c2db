"""The plug-in for vLLM. vLLM finds it by its entry point, and `MOE_VLLM=1` turns it on. It has nothing to call."""


def register() -> None:
    """vLLM calls this in each of its processes. It would only log an error of the import, so all work is done here."""
    from ._settings import Settings, flag

    if flag("MOE_VLLM"):
        from ._versions import check

        check()
        from ._hooks import install

        install(Settings.from_environment())
