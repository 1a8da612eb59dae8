"""The option ``tools``, in terms of ``chat_template_kwargs`` and ``environment``."""

from dataclasses import replace
from typing import Any

from rollout.engine.options import Options
from rollout.environments.toolbox import Toolbox, schemas_of
from rollout.errors import OptionError, OptionName
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import Tokenizer


def with_tools(options: Options, tokenizer: Tokenizer | None, prompts: Any) -> Options:
    """Options in which the tools' schemas reach the template, and an environment calls them."""
    tools, environment = options.tools or [], options.environment
    has_functions = any(map(callable, tools))
    if options.tool_parser is not None and not has_functions:
        raise OptionError("tool_parser", "has no effect with no function in ", OptionName("tools"))
    if not tools:
        return options
    if tokenizer is None or not tokenizer.has_chat_template:
        raise OptionError("tools", "needs tokenizer=, with a chat template")
    if options.has_tool_schemas:
        raise OptionError("tools", "is also in ", OptionName("chat_template_kwargs"), ". Keep one.")
    if isinstance(prompts, list | tuple) and any(isinstance(x, str) for x in prompts):
        raise OptionError("tools", "needs prompts that are lists of messages, and not text")
    schemas = {"tools": schemas_of(tools)}
    if has_functions:
        parser = TurnParser(tokenizer, reads_calls=True, tool_parser=options.tool_parser)
        environment = Toolbox(tools, parser, options.max_tool_result_chars).environment(environment)
    kwargs = options.chat_template_kwargs or {}
    kwargs = [x | schemas for x in kwargs] if isinstance(kwargs, list) else kwargs | schemas
    return replace(
        options, chat_template_kwargs=kwargs, environment=environment, tools=None, tool_parser=None
    )
