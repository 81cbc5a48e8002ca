"""The environment: a seed chooses a kind of task and an instance of it, and a reply is one action."""

from base64 import b64encode
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from claw.envs.base import SCREEN, Environment, Observation, Transition
from claw.envs.browser.actions import KEYS, Action, by_element, by_position, read_action
from claw.envs.browser.chromium import Tab, find_chromium, open_chromium
from claw.envs.browser.page import HEIGHT, WIDTH
from claw.envs.sharing import shared
from claw.errors import ClawError
from claw.markup import parse
from claw.pictures import PLACEHOLDER

KINDS = (
    *("click-button", "click-link", "click-dialog-2", "click-widget", "click-option", "choose-list"),
    *("click-checkboxes", "enter-text", "enter-text-dynamic", "enter-password", "login-user", "multi-orderings"),
)


class BrowserView(StrEnum):
    elements = "elements"
    picture = "picture"


ACTIONS = {
    BrowserView.elements: "click ELEMENT, type ELEMENT: TEXT",
    BrowserView.picture: f"click X Y (the page is {WIDTH} by {HEIGHT}), type: TEXT",
}


@dataclass
class Browser(Environment):
    """The reward is 1 if the page gives its full reward, and otherwise 0."""

    kinds: list[str] = field(default_factory=lambda: list(KINDS))  # MiniWoB++'s names for the kinds of task
    view: BrowserView = BrowserView.elements  # a list of the page's elements, or its screenshot
    choices: bool = True  # restrict the reply to the actions that the page offers; false allows any text to be typed
    screenshots: bool = True  # keep one for each action, for the report. With `view=elements`, false saves time
    executable: str | None = None  # the browser's command; null looks for Chromium and Chrome

    replays = False  # a real browser may draw or scroll differently
    local_options = ("executable",)

    def __post_init__(self) -> None:
        self._files = _task_files(self.kinds)
        self._chromium = find_chromium(self.executable)
        self._held = ExitStack()
        self._opened: Tab | None = None
        self.system_prompt = f"You use a web page. Reply with one action: {ACTIONS[self.view]}, or key NAME."
        if not self.choices:
            self.system_prompt += f" The keys are {', '.join(KEYS)}."

    def reset(self, seed: int) -> Observation:
        self._file = self._files[seed % len(self._files)]
        self._page = self._tab.begin(self._file, seed)
        self._idle: set[str] = set()  # the replies that have left the page as it is now
        return replace(self._observe(), key=self._page.text())

    def step(self, reply: str) -> Transition:
        targets = self._page.targets() if self.view is BrowserView.elements else {}
        action = read_action(parse(reply, tools=False, final=True).content, targets) or Action()
        if action.element is not None:
            action = replace(action, position=self._tab.locate(action.element))
        info = self._screen_before(action)
        if action.element is not None and self._page.elements[action.element].kind == "option":
            self._tab.choose(action.element)
        else:
            self._tab.perform(action)

        before, self._page = self._page, self._tab.look()
        self._idle = self._idle | {reply} if self._page.text() == before.text() else set()
        reward = float(self._page.solved)
        info["turn_metrics"] = {f"{self._file.stem}_reward": reward}
        seen = Observation("The task is over.") if self._page.done else self._observe()
        return Transition(seen, reward, self._page.done, self._page.solved, info)

    def close(self) -> None:
        self._held.close()

    @property
    def _tab(self) -> Tab:
        """Not a cached_property, which before Python 3.12 would make all tabs wait for each other."""
        if self._opened is None:
            chromium = self._held.enter_context(shared(open_chromium, self._chromium))
            self._opened = self._held.enter_context(closing(chromium.open_tab()))
        return self._opened

    def _observe(self) -> Observation:
        if self.view is BrowserView.picture:
            self._shown = self._tab.screenshot()
            seen = Observation(f"{PLACEHOLDER}{self._page.instruction}", images={PLACEHOLDER: [self._shown]})
            offered = by_position(self._page)
        else:
            seen = Observation(self._page.text())
            possible = by_element(self._page)
            offered = [action for action in possible if action not in self._idle] or possible
        return replace(seen, choices=tuple(offered)) if self.choices else seen

    def _screen_before(self, action: Action) -> dict[str, Any]:
        if not self.screenshots:
            return {}
        picture = self._shown if self.view is BrowserView.picture else self._tab.screenshot()
        click = action.position and (round(action.position[0] / WIDTH, 3), round(action.position[1] / HEIGHT, 3))
        return {SCREEN: {"picture": b64encode(picture).decode(), "click": click}}


def _task_files(kinds: list[str]) -> list[Path]:
    """The package is not imported, since only its pages are used."""
    package = find_spec("miniwob")
    if not (package and package.origin and find_spec("playwright")):
        raise ClawError("env=browser needs MiniWoB++ and Playwright: pip install 'claw-rl[browser]'.")
    folder = Path(package.origin).parent / "html" / "miniwob"
    files = {file.stem: file for file in folder.glob("*.html")}
    if not kinds:
        raise ClawError("env.kinds is empty. Name some, as in env.kinds=[click-button,login-user].")
    for kind in kinds:
        if kind not in files:
            (nearest,) = get_close_matches(kind, files, n=1, cutoff=0)
            raise ClawError(f"MiniWoB++ has no task '{kind}'. Did you mean {nearest}? All are in {folder}.")
    return [files[kind] for kind in kinds]
