"""What can be told of an owner whose pid means nothing here."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from servegate.node.owner import Owner
from servegate.node.owner_lock import OwnerLock, alive
from servegate.runtimes.base import Found, Tag
from servegate.runtimes.orphans import orphans, unjudged


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def far(site, stack):
    return replace(OwnerLock(site, "a-b", stack).owner, host="another-pod", namespace=1)


def test_it_lives_as_long_as_it_holds_its_lock(site, stack, far):
    assert alive(Owner.parse(str(far)), site) is True
    stack.close()
    assert alive(Owner.parse(str(far)), site) is False


def test_the_next_holder_of_its_file_does_not_bring_it_back(site, stack, far):
    stack.close()
    assert OwnerLock(site, "c-d", stack).owner.lock.partition(",")[0] == far.lock.partition(",")[0]
    assert alive(far, site) is False


def test_a_file_of_the_same_name_in_another_folder_says_nothing(tree, far):
    other = tree.site(locks=tree.root / "other")
    assert alive(far, other) is None
    with ExitStack() as stack:
        OwnerLock(other, "c-d", stack)
    assert alive(far, other) is None


def test_a_live_owner_is_not_dead_for_having_had_its_file_deleted(site, far):
    (site.node.locks / "owner-0.lock").unlink()
    with ExitStack() as stack:
        OwnerLock(site, "c-d", stack)
    assert alive(far, site) is None


def test_labels_of_the_first_release_go_by_pid_alone(site):
    me = Owner.me()
    labels = {
        "live": f"{me.host}:{me.pid}:{me.start}:{me.namespace}",
        "dead": f"{me.host}:{me.pid}:1:{me.namespace}",
        "far": f"{me.host}:{me.pid}:1:1",
        "garbled": "?",
    }
    servers = [Found(Tag(name, name, owner), "processes", bool) for name, owner in labels.items()]
    assert [found.tag.cell for found in orphans(servers, site)] == ["dead"]
    assert [found.tag.cell for found in unjudged(servers, site)] == ["far", "garbled"]
