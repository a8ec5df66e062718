"""Grade a long reply by its claims, after FActScore (Min et al., 2023), with sentences in place of atomic facts.

Without a reference, a claim is held against the other samples, as in SelfCheckGPT (Manakul et al., 2023).
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

from data_builders.grading import figures
from data_builders.grading.details import Checked, check_details
from data_builders.grading.graders import Attempt, AttemptWithSamples, Review, ScreeningGrader, one_by_one
from data_builders.grading.matching.matcher import match
from data_builders.grading.matching.terms import bare_stance
from data_builders.grading.matching.vocabulary import FUNCTION_WORDS
from data_builders.grading.refusals import Refusals
from data_builders.grading.replies import attempted_answer, standing_reply
from data_builders.grading.roles import read_clause
from data_builders.grading.statements import particulars, split_claims, stems, without_small_talk
from data_builders.grading.text import FILLER, words
from data_builders.records import Claim, Entailer, Question, Reply, Verdict

Mark = Literal["supported", "contradicted", "unsupported"]
Check = tuple[str, str, str]  # a text, a claim to hold against it, and the question, whose names the claim may use

DECISIVE: tuple[Mark, ...] = ("supported", "contradicted")
SHORT_ANSWER = 8  # words
BRIEF_REFERENCE = 3  # claims; such a reference answers one question, and the rest of it is detail
PROSE = 40  # words; such a reference describes a subject, of which much else is true
SURE_IN_PROSE = 0.9  # of a contradiction; under it, a small model has often only seen a further fact
MAX_UNSUPPORTED, MIN_COVERAGE = 0.25, 0.25  # for any other reference, unless the recipe sets them


def is_long(question: Question) -> bool:
    return bool(question.answers) and not question.choices and len(question.answers[0].split()) > SHORT_ANSWER


def mark_claims(
    entailer: Entailer, checks: Sequence[Check], by_sentence: bool, in_prose: Container[Check] = ()
) -> dict[Check, Mark]:
    """The likeliest premise is tried first, and only it can contradict: unrelated ones often seem to."""
    marks: dict[Check, Mark] = dict.fromkeys(checks, "unsupported")
    waiting = {check: _premises(*check) if by_sentence else [check[0]] for check in marks}
    waiting = {check: premises for check, premises in waiting.items() if premises}
    first = True
    while waiting:
        pairs = {check: (premises.pop(0), check[1]) for check, premises in waiting.items()}
        unsettled = [(premise, claim) for premise, claim in pairs.values() if premise != claim]
        scores = dict(zip(unsettled, entailer.entailment(unsettled), strict=True))
        for check, pair in pairs.items():
            (text, claim, asked), (entailed, contradicted) = check, scores.get(pair, (1.0, 0.0))
            grounded = particulars(claim) <= stems(f"{text} {asked}")
            if grounded and entailed > 0.5:
                marks[check] = "supported"
            elif first and contradicted > (SURE_IN_PROSE if check in in_prose else 0.5):
                marks[check] = "contradicted"
            if not grounded or marks[check] == "supported" or not waiting[check]:
                del waiting[check]
        first = False
    doubtful = [check for check, mark in marks.items() if by_sentence and mark == "unsupported"]
    return marks | dict.fromkeys(_rewordings(entailer, doubtful), "supported")


def _rewordings(entailer: Entailer, checks: Sequence[Check]) -> list[Check]:
    """Claims that say a sentence in other words, where a small model sees the entailment only the other way round.

    One that adds to the sentence entails it too. So it must have the same names and numbers, and be about as long.
    """
    pairs = {}
    for text, claim, asked in checks:
        for sentence in _premises(text, claim, asked)[:1]:
            theirs, own = (particulars(part) - stems(asked) for part in (sentence, claim))
            before, after = words(sentence), words(claim)
            if own and own == theirs and len(after) <= len(before) + 2 and not set(before) - FILLER <= set(after):
                pairs[text, claim, asked] = claim, sentence
    scores = entailer.entailment(list(pairs.values()))
    return [check for check, (entailed, _) in zip(pairs, scores, strict=True) if entailed > 0.9]


def _second_look(entailer: Entailer, marks: dict[Check, Mark]) -> dict[Check, Mark]:
    """Against a brief reference: a small model waves a swapped number through, and is unsure of a bare one."""
    revised: dict[Check, Mark] = {}
    near_copies = {}
    for check, mark in marks.items():
        text, claim, asked = check
        if claim in split_claims(text):
            continue
        holds = figures.short_answer_holds(*check)
        original = figures.changed_word(text, claim)
        grounded = particulars(claim) <= stems(f"{text} {asked}")
        if figures.drops_only_the_subject(text, claim):
            revised[check] = "supported"
        elif figures.changes_a_unit(text, claim):
            revised[check] = "contradicted"
        elif holds is not None:
            revised[check] = "supported" if holds else "contradicted"
        elif figures.misplaces_a_number(text, claim) or (original and figures.differs_in_negation(original, claim)):
            revised[check] = "contradicted"
        elif figures.only_reorders(text, claim):
            revised[check] = "supported"
        elif original and mark == "supported":
            near_copies[check] = (claim, original)
        elif mark == "unsupported" and grounded and not original and figures.adds_little(*check):
            revised[check] = "supported"
        elif mark == "contradicted" and not grounded and _restates(text, claim):
            revised[check] = "unsupported"  # a small model takes any added figure for a contradiction
    # A word in another's place must mean the same, so the claim has to entail its original too.
    for check, (entailed, _) in zip(near_copies, entailer.entailment(list(near_copies.values())), strict=True):
        if entailed < 0.9:
            revised[check] = "unsupported"
    return revised


@dataclass(frozen=True)
class ClaimGrader:
    """A question with a short answer goes to the default matcher, so one file can hold both kinds."""

    entailer: Entailer
    refusals: Refusals
    max_unsupported: float | None  # with a share, no reference is taken for prose
    min_coverage: float | None
    by_sentence: bool = True  # a language model as judge reads the whole text

    def grade(self, replies: Sequence[Attempt]) -> list[Verdict]:
        return [verdict for verdict, _ in self.review([(question, text, ()) for question, text in replies])]

    def review(self, replies: Sequence[AttemptWithSamples]) -> list[Review]:
        cases = [self._case(*reply) for reply in replies]
        checks, brief, in_prose = list[Check](), list[Check](), set[Check]()
        for judged in filter(None, cases):
            checks += judged.checks
            if judged.is_brief and self.by_sentence:
                brief += judged.own_checks
            if judged.is_prose:
                in_prose.update(judged.own_checks)
        marks = mark_claims(self.entailer, checks, self.by_sentence, in_prose)
        marks |= _second_look(self.entailer, {check: marks[check] for check in brief})
        short, reviews = ScreeningGrader(one_by_one(match), self.refusals), list[Review]()
        for (question, text, _), case in zip(replies, cases, strict=True):
            if case is None:
                reviews.append((short.grade([(question, text)])[0], ()))
            else:
                reviews.append(self._conclude(case, marks))
        return reviews

    def _case(self, question: Question, text: str, samples: Sequence[Reply]) -> "_Case | None":
        """None where the matcher decides. It also gets a reference that is all question or courtesy."""
        if not question.answerable or (question.answers and not (is_long(question) and split_claims(question.target))):
            return None
        whole, text = text, standing_reply(text)
        act = self.refusals.read(text, question.question).act
        if act == "doubts" and attempted_answer(text) not in question.answers:
            return _Case(question.question, [], {}, [])
        said, wanted = split_claims(attempted_answer(text)), split_claims("".join(question.answers[:1]))
        if any(map(without_small_talk, wanted)):  # otherwise "Please contact our team" is the very answer
            said = list(filter(None, (claim if claim in wanted else without_small_talk(claim) for claim in said)))
        if not said and bare_stance(attempted_answer(text)[:60]) and wanted and figures.is_yes_or_no(wanted[0]):
            said = ["Yes."]  # "Of course!" is a courtesy anywhere else
        wanted = [claim for claim in wanted if without_small_talk(claim)] or wanted
        if any(map(Refusals().found_in, wanted)):  # "I cannot give refunds" may be the very answer
            about = {stem for stem in stems(question.target) if len(stem) > 3}
            claims = [claim for claim in said if len(stems(claim) & about) > 1 or not self.refusals.found_in(claim)]
        else:  # a reply that declines one part and answers another is judged on what it does assert
            claims = [claim for claim in said if not self.refusals.found_in(claim)]
            if act == "declines" and sum(read_clause(claim).roles.answers > 0.5 for claim in claims) < 2:
                claims = []
        if not claims:
            return _Case(question.question, [], {}, [])
        if question.answers:
            is_prose = self.max_unsupported is None and len(question.target.split()) >= PROSE
            return _Case(question.question, claims, {"\n".join(question.answers): 1}, wanted, is_prose)
        others: Counter[str] = Counter()
        for reply in samples:
            is_itself = reply.text == whole  # none vouches for itself
            others[attempted_answer(standing_reply(reply.text))] += reply.count - 1 if is_itself else reply.count
        return _Case(question.question, claims, +others, [])

    def _conclude(self, case: "_Case", marks: dict[Check, Mark]) -> Review:
        claims = []
        for claim in case.claims:
            votes: Counter[Mark] = Counter()
            for source, count in case.sources.items():
                votes[marks[source, claim, case.asked]] += count
            majority = (m for m in DECISIVE if votes[m] and 2 * votes[m] >= votes.total())
            claims.append(Claim(claim, next(majority, "unsupported")))
        details = []
        if case.wanted and not case.is_brief:
            details = check_details(case.claims, case.reference, case.asked)
            if self.by_sentence:
                claims = [_by_its_details(*pair, case) for pair in zip(claims, details, strict=True)]
        omitted = [claim for claim in case.wanted if marks[case.said, claim, case.asked] != "supported"]
        if case.is_prose:
            verdict = self._of_prose(case, claims, omitted, details)
        else:
            verdict = self._of_an_answer(case, claims, omitted, marks)
        return verdict, (*claims, *(Claim(claim, "omitted") for claim in omitted))

    def _of_an_answer(
        self, case: "_Case", claims: Sequence[Claim], omitted: Sequence[str], marks: dict[Check, Mark]
    ) -> Verdict:
        most = MAX_UNSUPPORTED if self.max_unsupported is None else self.max_unsupported
        least = MIN_COVERAGE if self.min_coverage is None else self.min_coverage
        is_enough = len(case.wanted) - len(omitted) >= least * len(case.wanted)
        if case.is_brief and least <= 0.5 and not is_enough:
            supported = [check for check in case.own_checks if marks[check] == "supported"]
            is_enough = any(figures.answers_the_question(*check) for check in supported)
        unsupported = [claim.text for claim in claims if claim.mark == "unsupported"]
        if case.is_brief and not omitted:
            unsupported = [claim for claim in unsupported if not any(_restates(own, claim) for own in case.wanted)]
        if any(claim.mark == "contradicted" for claim in claims) or len(unsupported) > most * len(claims):
            return "wrong"
        if len(unsupported) == len(claims) or not is_enough:
            return "abstained"  # it says nothing false, and too little to count as an answer
        return "correct"

    def _of_prose(
        self, case: "_Case", claims: Sequence[Claim], omitted: Sequence[str], details: Sequence[Checked]
    ) -> Verdict:
        """What the reference does not mention is not thereby false, but something must be confirmed."""
        counts = Counter(claim.mark for claim in claims)
        if counts["contradicted"]:
            return "wrong"
        named = frozenset[str]().union(*(claim.named for claim in details))
        unconfirmed = frozenset[str]().union(*(claim.unconfirmed for claim in details))
        has_support = counts["supported"] or len(omitted) < len(case.wanted) or any(claim.right for claim in details)
        if not has_support and 2 * len(unconfirmed) >= len(named):
            return "wrong" if len(unconfirmed) > 1 else "abstained"  # it is about something else, or too vague to check
        is_enough = len(case.wanted) - len(omitted) >= (self.min_coverage or 0) * len(case.wanted)
        return "correct" if is_enough else "abstained"


@dataclass(frozen=True)
class _Case:
    asked: str
    claims: list[str]
    sources: dict[str, int]  # what they are held against, and how many samples said it
    wanted: list[str]  # the reference's claims
    is_prose: bool = False

    @property
    def reference(self) -> str:
        return next(iter(self.sources))

    @property
    def said(self) -> str:
        return "\n".join(self.claims)

    @property
    def is_brief(self) -> bool:
        return 0 < len(self.wanted) <= BRIEF_REFERENCE and not self.is_prose

    @property
    def own_checks(self) -> list[Check]:
        return [(source, claim, self.asked) for claim in self.claims for source in self.sources]

    @property
    def checks(self) -> list[Check]:
        return self.own_checks + [(self.said, claim, self.asked) for claim in self.wanted]


def _by_its_details(claim: Claim, details: Checked, case: _Case) -> Claim:
    """Among several facts a small model misses the wrong one, and it takes a remark on another matter for a denial."""
    if details.wrong:
        return Claim(claim.text, "contradicted")
    shared = set(words(claim.text)) & set(words(case.reference))
    is_broken_off = claim.text == case.claims[-1] != case.claims[0] and claim.text[-1].isalnum()
    if claim.mark == "contradicted" and case.is_prose and (is_broken_off or shared <= FUNCTION_WORDS | FILLER):
        return Claim(claim.text, "unsupported")
    return claim


def _restates(wanted: str, claim: str) -> bool:
    """The claim has all the names and numbers of the reference's, and most of its words. It may add a detail."""
    own, theirs = stems(wanted) - FILLER, stems(claim)
    is_whole = particulars(wanted) <= theirs and 2 * len(own & theirs) > len(own)
    return is_whole and not figures.changed_word(wanted, claim)


def _premises(text: str, claim: str, asked: str) -> list[str]:
    """The closest sentences, alone and in pairs: a small model is lost in a paragraph."""
    sentences, wanted = split_claims(text), set(words(claim)) - FILLER
    held = {sentence: wanted.intersection(words(sentence)) for sentence in sentences}
    spread = Counter(word for shared in held.values() for word in shared)
    topic = set(words(asked))  # its words say little about which sentence is meant

    def distance(sentence: str) -> tuple[bool, float, int]:
        overlap = sum((0.3 if word in topic else 1) / spread[word] for word in held[sentence])
        return sentence != claim, -overlap, -len(stems(sentence) & stems(claim))

    best = sorted(sentences, key=distance)[:2]
    # The first sentence usually names what a later "it" stands for.
    groups = [best[:1], best[1:], best, {*sentences[:1], *best[:1]}]
    return list(dict.fromkeys(" ".join(sorted(group, key=sentences.index)) for group in groups if group))
