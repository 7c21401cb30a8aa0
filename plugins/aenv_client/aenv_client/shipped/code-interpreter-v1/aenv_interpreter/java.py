"""The kernel for Java, which is JJava."""

from aenv_interpreter import variables
from aenv_interpreter.events import Event
from aenv_interpreter.jupyter import JupyterKernel

JJAVA = "/usr/local/share/jupyter/kernels/java/jjava.jar"


class JavaKernel(JupyterKernel):
    def __init__(self) -> None:
        opens = ("--add-opens", "jdk.jshell/jdk.jshell=ALL-UNNAMED")
        argv = ["/usr/bin/java", *opens, "-jar", JJAVA, "{}"]
        super().__init__(argv, variables.JAVA, needs_tcp=True)

    async def interrupt(self) -> None:
        """A signal would end the JVM."""
        request = self._session.msg("interrupt_request", {})
        await self._sockets["control"].send_multipart(self._session.serialize(request))

    async def _emit(self, event: Event) -> None:
        # On E2B, `println` gives its line break as a piece of its own, and programs index pieces.
        if event["type"] == "stdout" and (text := event["text"]) != "\n" and text.endswith("\n"):
            await super()._emit(event | {"text": text[:-1]})
            event = event | {"text": "\n"}
        await super()._emit(event)
