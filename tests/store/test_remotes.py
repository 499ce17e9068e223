"""Data on remotes, through DVC: an S3 server on loopback, folders, and switches between them."""

import shutil
import socket
import uuid

import pytest

from gm.store import remote


@pytest.fixture(scope="module")
def endpoint():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint):
    import boto3

    return boto3.resource("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture
def dvc_calls(monkeypatch):
    calls, run = [], remote.run_dvc
    monkeypatch.setattr(remote, "run_dvc", lambda *words, **env: calls.append(words[1]) or run(*words, **env))
    return calls


def use_s3(box, name, endpoint):
    box.gm("init", "--remote", f"s3://{name}/goldens").expect(0)
    box.dvc("remote", "modify", "goldens", "endpointurl", endpoint).expect(0)


@pytest.mark.extras
def test_push_clone_verify_diff_and_restore_on_s3(project, bucket, endpoint, dvc_calls):
    use_s3(project, bucket.name, endpoint)
    project.net("other")
    for activation in ("ReLU()", "GELU()", "Tanh()"):
        project.net(activation=activation, options='precisions=("fp32", "bf16")')
        project.gm("regenerate", "-m", activation).expect(0)
        project.commit(activation)
    project.commit("Unrelated")
    assert "gm push" in project.gm("status", "--check").expect(1).out
    pushed = project.gm("push", "--json").expect(0).json
    assert (len(pushed["moved"]), len(pushed["earlier"]), len(list(bucket.objects.all()))) == (3, 4, 7)
    assert project.gm("push", "--json").expect(0).json["moved"] == []

    clone = project.clone()
    dvc_calls.clear()
    clone.gm("verify", "--exact").expect(0)
    assert dvc_calls == ["fetch"]
    assert "revision 1-" in clone.gm("diff", "HEAD~3").expect(0).out
    clone.gm("restore", "net", "--rev", "HEAD~2").expect(0)
    clone.net(activation="GELU()", options='precisions=("fp32", "bf16")')
    clone.gm("verify", "--exact").expect(0)
    assert dvc_calls == ["fetch"] * 3
    project.clone("stock").dvc("pull").expect(0)


@pytest.mark.extras
def test_damaged_and_absent_objects_on_s3_are_errors_of_their_own_case(project, bucket, endpoint, dvc_calls):
    use_s3(project, bucket.name, endpoint)
    for seed, name in enumerate("abc"):
        project.net(name, seed=seed)
    project.gm("regenerate").expect(0)
    project.commit("Record")
    project.gm("push").expect(0)
    damaged, absent, _ = bucket.objects.all()
    damaged.put(Body=b"damaged")
    absent.delete()
    dvc_calls.clear()
    results = project.clone().gm("verify", "--json").expect(1).results
    assert sorted(result["status"] for result in results) == ["error", "error", "pass"]
    assert all("no whole copy" in result["message"] for result in results if result["status"] == "error")
    assert dvc_calls == ["fetch"]


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_remote_is_named_without_waiting_for_dvc(project, dvc_calls, monkeypatch, listens):
    monkeypatch.setattr(remote, "_ANSWER_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        use_s3(project, "bucket", f"http://127.0.0.1:{server.getsockname()[1]}")
        project.net()
        project.gm("regenerate").expect(0)
        project.commit("Record")
        said = "The remote s3://bucket/goldens cannot be reached"
        assert said in project.gm("push").expect(2).err
        assert said in project.clone().gm("verify").expect(1).out
        project.gm("verify").expect(0)
    assert dvc_calls == []


@pytest.mark.extras
def test_switching_remotes_loses_nothing(recorded, bucket, endpoint, tmp_path):
    recorded.net(activation="GELU()")
    recorded.gm("regenerate", "-m", "GELU").expect(0)
    use_s3(recorded, bucket.name, endpoint)
    shutil.rmtree(recorded.root / ".dvc/cache")
    recorded.gm("push").expect(0)
    assert len(list(bucket.objects.all())) == 2
    shutil.rmtree(recorded.root / ".dvc/store")
    recorded.commit("Move to S3")

    second = recorded.clone("second")
    second.gm("init", "--remote", tmp_path / "share").expect(0)
    second.gm("push").expect(0)
    second.commit("Move to a folder")
    bucket.objects.delete()
    third = second.clone("third")
    third.gm("verify").expect(0)
    third.gm("init", "--remote", ".dvc/store").expect(0)
    pushed = third.gm("push", "--json").expect(0).json
    assert (len(pushed["moved"]), len(pushed["earlier"]), pushed["lost"]) == (1, 1, [])
    assert len(list(third.root.glob(".dvc/store/files/md5/*/*"))) == 2


def test_push_repairs_a_folder_and_only_warns_about_a_lost_earlier_version(project, tmp_path):
    project.gm("init", "--remote", tmp_path / "share").expect(0)
    project.net()
    project.gm("regenerate").expect(0)
    project.commit("Record")
    project.net(activation="GELU()")
    project.gm("regenerate", "-m", "GELU").expect(0)
    shutil.rmtree(project.root / ".dvc/cache")
    assert "warning: goldens/net/baseline.safetensors@" in project.gm("push").expect(0).out
    (stored,) = tmp_path.glob("share/files/md5/*/*")
    stored.write_bytes(b"damaged")
    project.gm("status", "--check").expect(1)
    project.gm("push").expect(0)
    project.gm("status", "--check").expect(0)
    assert "Did you mean 'net'" in project.gm("push", "nett").expect(2).err


def test_damaged_copies_are_repaired_and_unknown_bytes_kept(recorded):
    for path in (recorded.root / "goldens/net/baseline.safetensors", *recorded.root.glob(".dvc/*/files/md5/*/*")):
        path.write_bytes(b"damaged")
    assert "no whole copy" in recorded.gm("verify").expect(1).out
    recorded.gm("push").expect(0)
    recorded.gm("verify").expect(0)
    assert [path.read_bytes() for path in recorded.root.glob("goldens/.aside/net/*")] == [b"damaged"]
    assert recorded.is_clean()
