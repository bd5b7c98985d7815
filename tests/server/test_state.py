import json
import shutil

import openai
import pytest
import tinker
import torch
from harness import runs
from harness.files import edit_json
from harness.rows import random_prompts
from harness.servers import WAIT, assert_near, datum, forward, prompt_scores, serving, step
from tinker import types

ROWS = random_prompts((9, 50, 30))
TOKENS, DATA = ROWS[0], [datum(row) for row in ROWS]


def test_saved_state_survives_a_kill(command, base, model, tmp_path):
    base = shutil.copytree(base, tmp_path / "model")
    for name in ("config.json", "generation_config.json"):  # as in a base model, whose configs lack the end of a turn
        edit_json(base / name, eos_token_id=0)
    settings = {"model": base, "output": tmp_path / "state", "serve.port": 0}
    with serving(settings) as server:
        with server.session() as service:
            client = service.create_lora_training_client(server.model, 4).result(WAIT)
            step(client, DATA)
            state, sampler = (
                save("one").result(WAIT).path for save in (client.save_state, client.save_weights_for_sampler)
            )
            configs = settings["output"].glob("runs/*/*/one/generation_config.json")  # written before any sampling
            assert [json.loads(path.read_text())["eos_token_id"] for path in configs] == [[0, 256]] * 2
            client.save_state("brief", ttl_seconds=1).result(WAIT)
            damaged = [save("bad").result(WAIT).path for save in (client.save_state, client.save_weights_for_sampler)]
            saved = forward(client, TOKENS)
            step(client, DATA)
            stepped = forward(client, TOKENS)
        assert "Another server" in command("serve", settings, expect=2).err
        server.process.kill()
        server.process.wait()

    # What a kill during an overwrite leaves.
    (folder,) = (tmp_path / "state").glob("runs/*/weights/one")
    folder.rename(folder.with_name(".one.replaced"))
    folder.with_name(".one.partial").mkdir()
    for file in (tmp_path / "state").glob("runs/*/*/bad/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    assert "other weights" in command("serve", settings, {"model": model("llama")}, expect=2).err

    with serving(settings, {"serve.session_timeout": 12}) as server:
        assert_near(server.scores(sampler, TOKENS), saved)
        service = server.http.post("/api/v1/create_session").json()
        creation = service | {"model_seq_id": 0, "lora_config": {"rank": 1}}
        assert server.http.post("/api/v1/create_model", json=creation).status_code == 200
        with server.session() as service:
            client = service.create_training_client_from_state_with_optimizer(state).result(WAIT)
            step(client, DATA)
            assert torch.equal(forward(client, TOKENS), stepped)
            for path in damaged:
                with pytest.raises(tinker.TinkerError, match="does not match its checksum"):
                    service.create_training_client_from_state(path).result(WAIT)
        with pytest.raises(openai.BadRequestError, match="does not match its checksum"):
            server.scores(damaged[1], TOKENS)
        run, name = damaged[1].removeprefix("tinker://").split("/", 1)
        assert (
            "checksum" in server.http.get(f"/api/v1/training_runs/{run}/checkpoints/{name}/external_weights_urls").text
        )
        server.wait_until("adapters", lambda adapters: adapters == 1)  # the silent session has ended
        listed = server.http.get("/api/v1/checkpoints").json()["checkpoints"]
        assert [checkpoint["tinker_path"] for checkpoint in listed] == [*damaged[::-1], sampler, state]


def test_a_folder_of_other_files_or_of_a_later_format_is_left_alone(command, base, tmp_path):
    settings = {"model": base, "output": tmp_path, "serve.port": 0}
    (tmp_path / "notes.txt").write_text("mine")
    assert "something other" in command("serve", settings, expect=2).err
    (tmp_path / "server.json").write_text('{"format_version": 99}')
    assert "format 99" in command("serve", settings, expect=2).err


@pytest.mark.parametrize(
    ("layout", "teachers_own"),
    [
        ({"pp": 2}, ", parallel.tp: 2"),
        pytest.param({"tp": 2}, ", parallel.dp: 2", marks=pytest.mark.slow),
        pytest.param({"dp": 2, "ep": 2}, "", marks=pytest.mark.slow),
        pytest.param({"cp": 2, "ep": 2}, ", parallel.pp: 2", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_several_ranks_give_what_one_does(server, base, teacher, adapters, tmp_path, layout, teachers_own):
    def use(running):
        with running.session() as service:
            clients = [service.create_lora_training_client(running.model, rank, 1).result(WAIT) for rank in (2, 5)]
            clients.append(service.create_training_client_from_state("mine").result(WAIT))
            calls = [client.forward_backward(DATA[index:], "cross_entropy") for index, client in enumerate(clients)]
            calls += [client.optim_step(types.AdamParams(learning_rate=0.02, eps=1.0)) for client in clients]
            norms = [call.result(WAIT).metrics["grad_norm:mean"] for call in calls[3:]]
            path = clients[0].save_state("one").result(WAIT).path
            clients[0] = service.create_training_client_from_state_with_optimizer(path).result(WAIT)
            samplers = [client.save_weights_and_get_sampling_client().result(WAIT) for client in clients[:2]]
            path = clients[2].save_weights_for_sampler("one").result(WAIT).path
            samplers.append(service.create_sampling_client(path).result(WAIT))
            params = types.SamplingParams(max_tokens=20, seed=1, stop=[])
            samples = [sampler.sample(types.ModelInput.from_ints(TOKENS), 2, params) for sampler in samplers]
            tokens = [sequence.tokens for call in samples for sequence in call.result(WAIT).sequences]
            scores = [forward(client, TOKENS) for client in clients]
            scores += [prompt_scores(sampler, TOKENS) for sampler in samplers]
            scores.append(running.scores(str(teacher), TOKENS))
            return norms, tokens, torch.stack(scores)

    settings = {"model": base, "adapter": adapters / "mine", "output": tmp_path}
    settings["serve.bases"] = f"{{model: {teacher}{teachers_own}}}"
    with serving(settings, {f"parallel.{key}": degree for key, degree in layout.items()}) as parallel:
        found, expected, ranks = use(parallel), use(server), runs.descendants(parallel.process.pid)
    assert found[0] == pytest.approx(expected[0], rel=1e-4) and found[1] == expected[1]
    assert_near(found[2], expected[2], atol=5e-4)
    runs.assert_all_end(ranks)
