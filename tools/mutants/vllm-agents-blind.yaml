# Faults in vLLM 0.35.0's chat path, parsers and structured output. A language model chose them without seeing the
# cases. Each was seen to change what a client gets.

- subject: vllm
  layer: e2e and not throughput
  patched: true
  changes:
    nullable-string-streamed-early:
      file: parser/engine/parser_engine.py
      old: "if set(extract_types_from_schema(schema)) == {\"string\"}:"
      new: "if \"string\" in extract_types_from_schema(schema):"
      shows: "With qwen3_coder, when a streamed tool call gives null (or a number) to a parameter whose schema allows a string or that other type, the streamed arguments stop inside an open string and are not valid JSON."
      suspect: traffic and mtp
    effort-overrides-thinking-off:
      file: entrypoints/openai/chat_completion/protocol.py
      old: "\"enable_thinking\" not in user_kwargs:"
      new: "not user_kwargs.get(\"enable_thinking\"):"
      shows: "When a request has both a reasoning_effort other than none and chat_template_kwargs enable_thinking=false, thinking is switched on anyway: the prompt leaves the think block open and the output comes back as reasoning."
      suspect: traffic and dense
    implicit-end-not-fed-to-grammar:
      file: v1/structured_output/__init__.py
      old: "return ConstraintBounds(end.offset, constraint_start)"
      new: "return ConstraintBounds(constraint_start, constraint_start)"
      shows: "When a tool grammar applies and the model goes from reasoning straight to <tool_call> without </think>, the grammar misses that token, so a required or named call is made to open twice (hermes: raw markup as content, no call) and a strict auto call goes unconstrained."
      suspect: traffic and dense
    hermes-content-up-to-last-call:
      file: tool_parsers/hermes_tool_parser.py
      old: "model_output.find(self.tool_call_start_token)"
      new: "model_output.rfind(self.tool_call_start_token)"
      shows: "With hermes, a whole (non-streamed) response with two or more tool calls also carries the raw <tool_call> markup of all but the last call in its content."
      suspect: traffic and dense
    reasoning-content-alias-dropped:
      file: entrypoints/openai/chat_completion/protocol.py
      old: "and msg.get(\"reasoning\") is None:"
      new: "and msg.get(\"reasoning\") is not None:"
      shows: "When a client sends back an assistant turn's thinking in reasoning_content (not reasoning) during a tool loop, that thinking is silently left out of the prompt, so prompt_tokens is lower and the model does not see it."
      suspect: traffic and dense
    strict-needs-all-tools:
      file: tool_parsers/structural_tag_registry.py
      old: "return any(_tool_is_strict(tool) for tool in tools)"
      new: "return all(_tool_is_strict(tool) for tool in tools)"
      shows: "With tool_choice auto and a tool list that mixes strict and non-strict tools, no grammar is applied, so a strict tool can be called with arguments that break its schema."
      suspect: traffic and dense
    reasoning-tail-lost-in-mixed-step:
      file: parser/abstract_parser.py
      old: "elif not delta_message.reasoning:"
      new: "elif not delta_message.content:"
      shows: "When one streamed step holds the last reasoning tokens, </think> and the first answer text (speculation), those last reasoning tokens are never sent, so streamed reasoning is shorter than in the whole response."
      suspect: traffic and mtp
    truncated-call-reported-complete:
      file: entrypoints/serve/utils/tool_calls_utils.py
      old: "finish_reason == \"stop\" and not forced_named_tool"
      new: "finish_reason in (\"stop\", \"length\") and not forced_named_tool"
      shows: "When max_tokens cuts the output in or after a tool call that the response carries, finish_reason is tool_calls instead of length, so the client takes a truncated call for a complete one."
      suspect: traffic and mtp
    pattern-with-one-length-bound:
      file: v1/structured_output/backend_xgrammar.py
      old: "\"minLength\" in schema or \"maxLength\" in schema"
      new: "\"minLength\" in schema and \"maxLength\" in schema"
      shows: "A response_format schema with a string that has a pattern or format and only one of minLength/maxLength no longer falls back to guidance, so the length bound is not enforced and the returned JSON can break the schema."
      suspect: traffic and dense
    param-trailing-newlines-stripped:
      file: parser/qwen3.py
      old: "value = value[:-1]"
      new: "value = value.rstrip(\"\\n\")"
      shows: "With qwen3_coder, a string argument that ends in a newline (such as file contents) loses it in a whole response, and when streamed either loses it or leaves the arguments as unterminated JSON."
      suspect: traffic and mtp
