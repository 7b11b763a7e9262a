"""The counters that come from the model's process, and the log beside them."""

from tests.serve.servers import REQUEST, eventually, serving


def test_drafts_and_preemptions_are_counted_while_requests_are_not_logged(tiny_engine, tmp_path):
    options = "--kv-cache-memory", "4e5"  # This holds one whole context, and not two.
    options += "--speculate", "ngram", "--num-draft-tokens", "2", "--log-level", "warning"
    with serving(tiny_engine, "cpu", tmp_path, *options) as server, server.client() as client:
        # Answers of two kinds of token make n-grams guess right only some of the time.
        request = REQUEST | {"logit_bias": {7: 100, 8: 100}, "temperature": 2, "seed": 1}
        client.completions.create(**request | {"max_tokens": 80})
        eventually(lambda: server.metric("running_choices") == 0)
        num_drafts = server.metric("draft_tokens_total")
        assert 0 < server.metric("accepted_draft_tokens_total") < num_drafts
        assert server.metric("preemptions_total") == 0

        usage = client.completions.create(n=2, **request).usage
        assert usage.completion_tokens == 2 * REQUEST["max_tokens"]
        eventually(lambda: server.metric("running_choices") == 0)
        assert server.metric("preemptions_total") > 0

        server.process.terminate()  # The server writes its waiting lines before it exits.
        assert server.process.wait(60) == 0
    assert "/v1/completions" not in server.log.read_text()
