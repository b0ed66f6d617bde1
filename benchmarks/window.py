"""The window's probes: `python window.py empty`, `tree FILE`, `click FILE` or `stalls MANY_TENSORS LARGE`."""

import itertools
import json
import os
import signal
import sys
import time


def empty() -> None:
    """Exits when a bare window has painted."""
    from PySide6.QtWidgets import QApplication, QWidget

    class Window(QWidget):
        def paintEvent(self, event: object) -> None:
            os._exit(0)

    app, window = QApplication([]), Window()
    window.resize(1280, 800)
    window.show()
    app.exec()


def tree(path: str) -> None:
    """Starts as `ckptscope FILE` does, and exits when the first row is painted."""
    from ckptscope import cli

    def watch_once_qt_is_loaded(number, handler, real=signal.signal):
        """The window sets its handler for SIGINT once it is built. Importing Qt sooner would change the start."""
        if number == signal.SIGINT:
            from ckptscope_gui.tree.delegate import RowDelegate

            RowDelegate.paint = lambda *_: os._exit(0)
        return real(number, handler)

    signal.signal, sys.argv = watch_once_qt_is_loaded, ["ckptscope", path]
    cli.main()


def click(path: str) -> None:
    """Prints the time from a click on Load to the run's first sample in the window, 5 s after the file was opened."""
    from PySide6.QtCore import QTimer
    from PySide6.QtWidgets import QApplication

    from ckptscope.loading.results import RunUpdate
    from ckptscope.service.client import ProcessService
    from ckptscope.service.launch import launch_local
    from ckptscope_gui.window import MainWindow

    app, window = QApplication([]), MainWindow(ProcessService(launch_local()))
    window.show()
    window.open_location(path)

    def load() -> None:
        clicked = time.perf_counter()
        window.commands["load"].trigger()
        from ckptscope_gui.memory.tab import MemoryTab

        def stop_at_a_sample(tab: MemoryTab, update: RunUpdate, show=MemoryTab.update_run) -> None:
            show(tab, update)
            if update.run.samples:
                window.repaint()
                print(json.dumps({"seconds": time.perf_counter() - clicked}), flush=True)
                os._exit(0)

        MemoryTab.update_run = stop_at_a_sample

    QTimer.singleShot(5000, load)
    app.exec()


def stalls(many: str, large: str) -> None:
    """Prints the longest gap between ticks of a 1 ms timer, for each thing that a user does."""
    from PySide6.QtCore import QEventLoop, Qt, QTimer
    from PySide6.QtWidgets import QApplication

    from ckptscope.service.client import ProcessService
    from ckptscope.service.launch import launch_local
    from ckptscope_gui.window import MainWindow

    app, window = QApplication([]), MainWindow(ProcessService(launch_local()))
    window.resize(1280, 800)  # The offscreen platform's screen is smaller.
    window.show()
    app.processEvents()
    desk, longest = window.desk, {}

    def watch(name: str, action) -> None:
        ticks, loop, timer = [time.perf_counter()], QEventLoop(), QTimer(interval=1)

        def tick() -> None:
            ticks.append(time.perf_counter())
            if window.connection.runner.is_busy():
                quiet.start()

        quiet = QTimer(interval=400, singleShot=True)
        quiet.timeout.connect(loop.quit)
        timer.timeout.connect(tick)
        for each in (timer, quiet):
            each.start()
        QTimer.singleShot(0, action)
        loop.exec()
        timer.stop()
        longest[name] = max(later - earlier for earlier, later in itertools.pairwise(ticks))

    watch("open", lambda: window.open_location(many))
    pane = desk.workspace.tree
    watch("expand", window.commands["expand"].trigger)
    watch("sort", lambda: pane.view.header().setSortIndicator(0, Qt.SortOrder.DescendingOrder))
    watch("filter", lambda: pane.filter.setText("experts.7"))
    watch("scroll", pane.view.scrollToBottom)
    watch("open another", lambda: window.open_location(large))
    watch("compare", window.commands["compare"].trigger)
    window.close()
    print(json.dumps(longest))


if __name__ == "__main__":
    {"empty": empty, "tree": tree, "click": click, "stalls": stalls}[sys.argv[1]](*sys.argv[2:])
