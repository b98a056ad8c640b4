"""Chooses the part of the graph that a page draws: a few neighbours of each node, failing ones first."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from alerts.table_alerts import one_failure_at_each
from jobs.statuses import RUN_FAILED
from lineage.graph import traversal
from lineage.graph.traversal import EDGE_ENDS, MAX_EDGES, Direction, NodeRow, Region, Visibility, id_list
from lineage.models import Edge, Node
from lineage.models.graph import NodeKind

PAGE_SIZE = 8  # neighbours of one node that are drawn at a time
MAX_NEIGHBOURS = 10_000  # neighbours that are considered
# The first drawing goes this far, and adds this many nodes, in each direction.
MAX_HOPS, MAX_FIRST_NODES = 3, 14
MAX_FULL_NODES = 250  # that the full-page drawing starts with, in each direction


@dataclass
class DrawnNode:
    node: int
    key: str  # its id on the page; a dbt job's two nodes share one
    kind: str
    name: str
    url: str
    job_id: UUID | None = None
    problem: str = ""  # why it is marked as failing
    is_ambiguous: bool = False


@dataclass
class GraphView:
    visibility: Visibility
    nodes: dict[str, DrawnNode] = field(default_factory=dict)
    edges: dict[tuple[str, str], None] = field(default_factory=dict)
    # By node and direction: how many neighbours are drawn, and how many there are.
    counts: dict[tuple[str, Direction], tuple[int, int]] = field(default_factory=dict)
    # By node id: the failing condition, or an empty text. It has only the nodes that were looked up.
    _conditions: dict[int, str] = field(default_factory=dict)

    def draw_around(self, starts: dict[Direction, Collection[int]]) -> list[str]:
        """Draws the start nodes and their nearest neighbours. Returns the start nodes' keys."""
        described = self.describe({node for nodes in starts.values() for node in nodes})
        centre = list(dict.fromkeys(drawn.key for drawn in described.values()))[:MAX_FIRST_NODES]
        for direction, nodes in starts.items():
            frontier = [drawn for pk, drawn in described.items() if pk in nodes and drawn.key in centre]
            self.nodes |= {drawn.key: drawn for drawn in described.values() if drawn.key in centre}
            limit = len(self.nodes) + MAX_FIRST_NODES
            for _ in range(MAX_HOPS):
                if 0 < len(frontier) <= (room := limit - len(self.nodes)):
                    frontier = self.expand(frontier, direction, room=room)
        return centre

    def draw_all(self, starts: dict[Direction, Collection[int]]) -> list[str]:
        """Like `draw_around`, but it goes as far as the graph does, up to `MAX_FULL_NODES`."""
        centre: dict[str, None] = {}
        for direction, nodes in starts.items():
            reached, is_complete = traversal.edges_from(nodes, direction, MAX_EDGES)
            nearest = Region(reached).around(nodes, MAX_EDGES)
            described = self.describe(nearest)
            chosen = [described[pk] for pk in nearest if pk in described][: len(nodes) + MAX_FULL_NODES]
            for drawn in chosen:
                self.nodes.setdefault(drawn.key, drawn)
            centre |= {drawn.key: None for drawn in chosen if drawn.node in nodes}
            neighbours: dict[str, set[str]] = defaultdict(set)
            for drawn in chosen:
                ids = _visible_neighbours(drawn.node, reached, described)
                neighbours[drawn.key].update(described[pk].key for pk in ids)
            for key, others in neighbours.items():
                for other in sorted(others & self.nodes.keys()):
                    self.edges[(key, other) if direction == "downstream" else (other, key)] = None
                if is_complete and others <= self.nodes.keys():
                    self.counts[key, direction] = len(others), len(others)
        self._drop_implied_writes()
        return list(centre)

    def _drop_implied_writes(self) -> None:
        """A dbt job writes every model. Lines to all of them would hide the lines between the models."""
        parents = defaultdict(set)
        for source, target in self.edges:
            if (target, source) not in self.edges:
                parents[target].add(source)
        self.edges = {
            (source, target): None
            for source, target in self.edges
            if not (self.nodes[source].job_id and self.nodes[target].kind == NodeKind.TABLE)
            or not any(
                (source, parent) in self.edges for parent in parents[target] if not self.nodes[parent].job_id
            )
        }

    def expand(
        self, frontier: list[DrawnNode], direction: Direction, skip: int = 0, room: int = PAGE_SIZE
    ) -> list[DrawnNode]:
        """Draws a page of each node's neighbours. Returns the nodes that were not drawn before."""
        near, far = EDGE_ENDS[direction]
        keys = {drawn.node: drawn.key for drawn in frontier}
        edges = Edge.objects.filter(**{f"{near}__in": keys}).values_list(near, far).distinct()
        reached: dict[int, list[int]] = defaultdict(list)
        for node, other in edges[:MAX_NEIGHBOURS]:
            reached[node].append(other)
        described = self._describe_through_hidden(reached, direction)
        neighbours: dict[str, dict[str, DrawnNode]] = defaultdict(dict)
        for node, others in reached.items():
            for drawn in filter(None, map(described.get, others)):
                neighbours[keys[node]][drawn.key] = drawn
        added, size = [], max(1, min(PAGE_SIZE, room // max(1, len(neighbours))))
        # Where all neighbours fit, it does not matter yet which of them fail.
        crowded = [own for own in neighbours.values() if skip or len(own) > size]
        self.mark_problems([drawn for own in crowded for drawn in own.values()])
        for key in dict.fromkeys(keys.values()):
            ranked = sorted(
                neighbours[key].values(), key=lambda drawn: (not drawn.problem, drawn.name, drawn.key)
            )
            self.counts[key, direction] = min(skip + size, len(ranked)), len(ranked)
            for other in ranked[skip : skip + size]:
                self.edges[(key, other.key) if direction == "downstream" else (other.key, key)] = None
                if other.key not in self.nodes:
                    self.nodes[other.key] = other
                    added.append(other)
        return added

    def describe(self, ids: Collection[int]) -> dict[int, DrawnNode]:
        """The nodes that the reader may see, by id. Pass those that are shown to `mark_problems`."""
        if not ids:
            return {}
        rows = self.visibility(Node).filter(pk__in=id_list(ids))
        nodes = rows.values_list(*NodeRow._fields, "table", "table__is_ambiguous", named=True)
        jobs = traversal.visible_jobs(nodes, self.visibility)
        described = {}
        for node in nodes:
            drawn = DrawnNode(node.id, str(node.id), node.kind, node.name, node.url, node.job_id)
            if node.table:
                drawn.url, drawn.is_ambiguous = f"/tables/{node.table}/", node.table__is_ambiguous
            elif node.job_id:
                if (job := jobs.get(node.job_id)) is None:
                    continue
                drawn.key, drawn.name, drawn.url = str(job.pk), str(job), job.get_absolute_url()
                drawn.problem = "Last run failed" if job.last_status in RUN_FAILED else ""
            described[node.id] = drawn
        return described

    def mark_problems(self, nodes: Collection[DrawnNode]) -> None:
        """Gives each node the condition that is failing there, if the reader may see that failure."""
        if new := {drawn.node for drawn in nodes} - self._conditions.keys():
            failing = one_failure_at_each(new, self.visibility)
            self._conditions |= {
                pk: failing[pk].get_condition_display() if pk in failing else "" for pk in new
            }
        for drawn in nodes:
            drawn.problem = self._conditions[drawn.node] or drawn.problem

    def data(self, centre: Iterable[str] = ()) -> dict[str, Any]:
        self.mark_problems(self.nodes.values())
        with_edges = {direction: self._nodes_with_edges(direction) for direction in EDGE_ENDS}
        nodes = []
        for key, drawn in self.nodes.items():
            data = {name: getattr(drawn, name) for name in ("kind", "name", "url", "problem", "is_ambiguous")}
            for direction in EDGE_ENDS:
                # A total of None means that the node has neighbours, but they were not counted yet.
                uncounted = None if drawn.node in with_edges[direction] else 0
                count, total = self.counts.get((key, direction), (0, uncounted))
                data[direction] = {"drawn": count, "total": total}
            nodes.append({"id": key, **data})
        edges = [{"source": source, "target": target} for source, target in self.edges]
        return {"centre": list(centre), "nodes": nodes, "edges": edges}

    def _describe_through_hidden(
        self, reached: dict[int, list[int]], direction: Direction
    ) -> dict[int, DrawnNode]:
        """Describes each node's neighbours, after adding the nearest visible nodes behind the hidden ones."""
        ids = {other for others in reached.values() for other in others}
        described = self.describe(ids)
        if hidden := ids - described.keys():
            beyond, _ = traversal.edges_from(hidden, direction, MAX_NEIGHBOURS)
            described |= self.describe({node for nodes in beyond.values() for node in nodes})
            for node, others in reached.items():
                reached[node] = _visible_neighbours(node, ChainMap({node: others}, beyond), described)
        return described

    def _nodes_with_edges(self, direction: Direction) -> set[int]:
        near = EDGE_ENDS[direction][0]
        edges = Edge.objects.filter(**{f"{near}__in": [drawn.node for drawn in self.nodes.values()]})
        return set(edges.values_list(near, flat=True).distinct())


def _visible_neighbours(node: int, edges: Mapping[int, list[int]], visible: Collection[int]) -> list[int]:
    """The node's neighbours, with each hidden one replaced by the nearest visible nodes behind it."""
    others = list(edges.get(node, ()))
    known = {node, *others}
    for other in others:  # the list grows during the loop
        new = set(() if other in visible else edges.get(other, ())) - known
        known |= new
        others.extend(new)
    return [other for other in others if other in visible]
