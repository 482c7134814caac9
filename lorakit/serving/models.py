"""A model behind the API: it lays a request out as training did, and asks as the model was scored."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from lorakit.adapter.open import SavedModel
from lorakit.data.answers import AnswerConfig
from lorakit.data.records import NOWHERE, Conversation, Message, Prompt, Stats
from lorakit.data.template import template_for_talking
from lorakit.data.turns import read_turns
from lorakit.inference.constraints import json_constraints
from lorakit.inference.generate import Answerer, generation_config
from lorakit.inference.guided import vocabulary_of
from lorakit.inference.request import Constraint, Request
from lorakit.inference.tools import ToolCalls
from lorakit.model.logprobs import Model
from lorakit.serving.choice import Choice
from lorakit.serving.protocol import MAX_CHOICES, ApiError, ChatBody, CompletionBody, Json, blaming

_OPEN_ENDED = 512
"""The default max_tokens where training does not say how long an answer is."""
_LONGEST_ANSWER = 2**15


class ServedModel:
    def __init__(self, saved: SavedModel, model: Model, answers: AnswerConfig, base_id: str | None) -> None:
        self.base_id, self._answers = base_id, answers
        self._answerer = Answerer(model, saved.template, answers)
        self.engine = self._answerer.engine
        self._talking = template_for_talking(saved.template) or saved.template
        self._vocabularies = {
            template: vocabulary_of(template) for template in (saved.template, self._talking)
        }
        self._meeting = lru_cache(16)(lambda schema: json_constraints(json.loads(schema), self._talking))

    def warm_up(self) -> None:
        """Or the first request would wait for the kernels and the grammar to compile."""
        prompts = self._answerer.template.prompts(["Hello", "Hello there, and how are you? " * 3])
        list(self._answerer.stream(prompts, generation_config(self._answers, max_new_tokens=4)))

    def choices(self, body: ChatBody | CompletionBody) -> list[Choice]:
        """`n` for each prompt. It may take a while, and leaves the engine alone."""
        if isinstance(body, ChatBody):
            with blaming("tools"):
                tools = self._tools(body)
            template, param = self._talking, "messages"
            prompts = [self._chat_prompt(body, [] if tools and tools.are_answers else body.tools)]
            tools = None if body.tool_choice == "none" else tools
            stop_ids = template.turn_stop_ids
            limit, top = body.max_completion_tokens or body.max_tokens, body.top_logprobs
            if top and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        else:
            if len(body.prompt) * body.n > MAX_CHOICES:
                raise ApiError(400, f"One request gets at most {MAX_CHOICES} choices. Send several.", "n")
            template, tools = self._answerer.template, None
            with blaming("prompt"):
                param, prompts = "prompt", template.prompts(body.prompt)
            stop_ids, limit, top = template.stop_ids, body.max_tokens, body.logprobs or 0
        if (length := max(len(prompt.ids) for prompt in prompts)) >= (context := self.engine.context_length):
            message = f"This model's maximum context length is {context} tokens, and the prompt has {length}."
            raise ApiError(400, f"{message} Shorten it.", param, "context_length_exceeded")

        asked = self._asked_constraints(body, tools)
        if asked or (template.config.has_answers and not self._answers.is_found):
            limit = limit or max(_OPEN_ENDED, self._answers.max_tokens)
        has_right_answers = not asked and (self._answers.greedy or self._answers.kind != "text")
        scored, stop, choices = self._answers if has_right_answers else None, [*filter(None, body.stop)], []
        config = generation_config(
            self._answers,
            max_new_tokens=limit and min(limit, _LONGEST_ANSWER),
            temperature=0 if body.top_p == 0 else body.temperature,
            top_p=body.top_p or None,
        )
        for prompt in prompts:
            with blaming("tools" if tools else "response_format"):
                start = (asked or self._answerer.constraint_for)(prompt)
            for draw in range(body.n):
                own = config if body.seed is None else replace(config, seed=(body.seed + draw) % 2**63)
                request = Request(prompt.ids, own, stop_ids, start and start.copy(), top_logprobs=top)
                choices.append(Choice(self._vocabularies[template], prompt, request, stop, tools, scored))
        return choices

    def _chat_prompt(self, body: ChatBody, tools: list[Json]) -> Prompt:
        template, config, stats, messages = self._talking, self._talking.config, Stats(), []
        with blaming("messages"):
            for turn in body.messages:
                if turn.content is None and turn.role != "assistant":
                    raise ValueError(f"a message of the role {turn.role} needs content.")
                read = read_turns([turn.model_dump()], NOWHERE, stats)
                messages += [
                    m._replace(role=turn.name) if turn.name and config.has_people else m for m in read
                ]
            if stats.dropped:
                raise ValueError("this server reads only text, and no images or other media.")
            self._check_turns(messages)
            laid_out = [m for m in template.with_defaults(messages) if m.content or m.role != "system"]
            ids = template.prompt(laid_out, tools)
        # Among people, the space after a name is no part of the message.
        return Prompt(" " if config.has_people else Conversation(messages).prompt, ids)

    def _check_turns(self, messages: list[Message]) -> None:
        """Our own layouts would pass over what they have no place for."""
        config, roles = self._talking.config, [message.role for message in messages]
        if not roles or (roles[-1] in ("assistant", "system") and not config.has_people):
            raise ValueError("the last message must be the user's, or a tool's result.")
        if config.turns == "rendered":
            return
        if "tool" in (roles[-1:] if config.has_answers else roles):  # A pair is only the last message.
            raise ValueError("this model was not trained on the results of tools. Leave them out.")
        systems = sum(bool(message.content) for message in messages if message.role == "system")
        if systems > (most := int(config.has_answers)):
            raise ValueError(f"this model takes {'one' if most else 'no'} system prompt.")
        if len(roles) > 1 and not config.takes_messages:
            raise ValueError("this model only continues text. Send one message, or use /v1/completions.")

    def _tools(self, body: ChatBody) -> ToolCalls | None:
        if not body.tools and body.tool_choice not in ("auto", "none"):
            raise ApiError(400, "tool_choice needs tools.", "tool_choice")
        if not body.tools:
            return None
        return ToolCalls(
            self._talking, body.tools, body.tool_choice, self._answers, parallel=body.parallel_tool_calls
        )

    def _asked_constraints(
        self, body: ChatBody | CompletionBody, tools: ToolCalls | None
    ) -> Callable[[Prompt], Constraint | None] | None:
        """Those that take the place of the model's own labels or schema."""
        form = body.response_format
        with blaming("response_format"):
            if (form.type == "json_schema") != bool(form.json_schema):
                raise ValueError("the type json_schema and the field json_schema go together.")
            if tools and form.type != "text":
                raise ValueError("it cannot be combined with tools, unless tool_choice is none.")
            if tools:
                return tools.constraint
            if form.json_schema:
                return self._meeting(json.dumps(form.json_schema.definition))
        writes_objects = self._answers.kind == "json" and (self._answers.schema or {}).get("type") == "object"
        return None if form.type == "text" or writes_objects else self._meeting('{"type": "object"}')
