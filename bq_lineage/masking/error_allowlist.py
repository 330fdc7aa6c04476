"""The allowlist of words that are common in error messages. Any other word in a message may be a data value.

A word that is missing from the list is replaced by `?`. Words that are also common personal names, such as "may" and
"will", are omitted where messages are understandable without them.
"""

import re
from functools import cache

_FUNCTION_WORDS = """
a about above across after again against all almost along already also although always among an and another any are
around as at be because been before being below between both but by can cannot could did do does done down due during
e each either else etc even ever every except few for from further g had has have here how however i if in instead into
is it its itself just least less many more most much must my neither never next no non none nor not now of off on once
one only or other our out outside over own per please rather s same several should since so some still such t than that
the their them then there these they this those three through to too twice two under unless until up upon us use via
was we were what when where whether which while who whose why with within without would yet you your zero
aren couldn didn doesn hasn isn wasn won
"""
_TYPE_WORDS = """
array bigdecimal bignumeric bool boolean byte bytes date datetime decimal dict double enum float float64 geography int
int32 int64 integer interval json list nan inf infinity null numeric object proto range record set str string struct
t1 t2 time timestamp tuple uint64 uuid
"""
_SQL_WORDS = """
aead aggregate alter analytic asc assert begin by call case cast clone cluster coalesce collate commit concat count
create cross cte ddl declare delete desc distinct div dml drop execute exists export extract foreign format full grant
group having immediate inner insert intersect join left like limit load materialize max merge min ml mod offset order
ordinal outer partition pivot primary procedure qualify raise recursive regexp replace revoke right rollback rollup safe
select snapshot sql sqrt st subquery sum transaction truncate tvf udf union unnest unpivot update upsert values window
"""
_PRODUCT_WORDS = """
api arrow ascii avro base32 base64 bigquery bq cloud cpu csv dataform dataframe dns drive errno eu gb gcs geo geog
geojson google googleapis googlesql grpc gzip hex hive http https iam id io ip iso isoformat java javascript jdbc js
jsonpath kb kms lang mb ms mysql oauth orc os pandas parquet postgres python rpc spark spreadsheet ssl tb tcp tls
lineage unicode uri url utc utf utf8 vpc wkb wkt xml yaml yyyy mm dd hh ss ssssss
"""
_TECHNICAL_WORDS = """
abort absent accept access account action active actual add additional address administrator affect aggregation alias
allocate allot allow alphanumeric ambiguous amount analysis anonymous appear append applicable application apply
approximate argument arithmetic assertion assign assignment associate assume attempt attribute authenticate
authentication authorize auto automatic available avg back backend backslash bad base batch become behavior belong big
billed billing binary bind bit bitwise blank block body bound boundary brace bracket branch break broken bucket buffer
bug build built busy cache calculate callable caller cancel cancellation cancelled capacity capture catalog caught cause
cell certificate chain change char character check child choose class clause client close code codec codepoint coerce
coercible collation collection colon column combination combine come comma command comment committed common comparable
compare comparison compatible compilation compile complete complex component compress compression computation compute
concatenate concatenation concurrent condition conditional config configuration configure conflict connect connection
consecutive consider consistent console constant constraint construct constructor consumer contact contain content
context continue control conversion convert coordinate copy correct correlate correspond corrupt cost credential current
cursor custom customer cycle daily data database dataset day de deadline debug declaration decode decorator decrypt deep
default define definition degree delimiter denied deny depend dependency deprecate depth describe description
deserialize destination detail detect determine device dictionary differ difference different digit dimension direct
directory disable disallow disk divide division doc document documentation domain dot driver dropped duplicate duration
dynamic early edge effect efficient element elimination empty enable enclose encode encounter encrypt encryption end
endpoint enforce engine enough ensure entire entity entry environment eof equal equality equivalent error escape
evaluate evaluation event exact example exceed exception excess exclude exclusive execution executor exhaust exist exit
expand expansion expect expiration expire explicit exponent expr expression extension external extra extraction fail
failure false fatal fault feature fetch field file fill filter final find finish finite first fit fix flag flatten
folder follow forbidden form found fraction fractional frame free frequent fresh function gateway general generate
generic get give given global got granularity graph greater grouping half halt handle handler hash header help
hexadecimal high higher hint hit host hour identical identifier identify identity ignore illegal implement implicit
import impossible include inclusive increase incremental index indicate indices infer info information initial
initialize inline input inside instance intend interface internal interrupt invocation invoke issue item iterable
iteration iterator job keep key keyset keyword kill kind known label lambda language large larger last late later latest
latitude lead learn legacy legal length letter level library line link literal local locate location lock log logic
logical login long longer longitude look lookup loop lose loss lost low lower made main make malformed manage manual map
match matrix maximum mean measure member memory message metadata method metric microsecond millisecond minimum minute
mismatch miss misspell mix mode model modification modifier modify module modulo moment month move multi multiple mutual
name namespace nanosecond nearest necessary need negative nest net network new newline node normal normalize note
nothing notice nullable number occur occurred occurrence old omit omitted open operand operate operation operator
optimize option optional organization origin original output overflow overlap override overwrite owner package pair
parameter parameterize parent parentheses parenthesis parenthesize parse parseable parser part partial pass password
path pattern payload peak peer pending percent perform perhaps period permanent permission permit permitted persist
persistent physical pipe pipeline place plan planning point policy polygon pool port position positional positive
possible precede precision predicate prefix prepare presence present prevent previous print prior priority privilege
problem proceed process produce program progress prohibit project property protect protocol provide provider proxy
pseudo public qualified qualifier queries query queue quota quote rate raw reach read readable reader ready reason
receive recent recognize recommend recover recursion redirect reduce refer reference referred refresh refuse region
register regular reject relate relation release remain remote remove rename repeat replacement reply report repository
represent representation request require reservation reserve reset resolution resolve resource respond response rest
restrict restriction result retrieve retry return review role root round routine row rule run running runtime sample
save saw scalar scale scan schedule schema scope script search sec second section security see seen segment selection
send sent separate separator sequence serial serializable serialize series server service session setting shape shard
share sheet shift short show shuffle side sign signal signature simple simultaneous single size skip skipped sla slot
slow small smaller socket solve something sort source space spec special specific specification specified specifier
specify split stack stage stale standalone standard star start state statement static status step stop stopped storage
store stream strict structure style sub submit submitted subscript subscriptable subsequent substring subtract succeed
success successful sufficient suffix suggest supertype supply support symbol syntax system table tag take target task
temp template temporary term terminate test text therefore thread threshold throw thrown tier timeout timezone together
token top total trace traceback trail train transfer transform transient transport treat trigger trip troubleshoot
troubleshooting true try type typical unable unary unavailable undefined underflow underlying underscore unexpected
unhashable unique unit unpack unreachable upload upper upstream usage user usual valid validate validation value
variable verification verify version vertex vertices view violate violation visit vs wait want warn warning way week
weekday weight whitespace whole wide width wildcard word work worker workflow workspace wrap writable write writer
written wrong year zone
"""
_IDENTIFIER_PART = r"[A-Z]?[a-z]++[0-9]*+|[A-Z]+(?![a-z])[0-9]*+|[^_]"
_SUFFIX_REPLACEMENTS = [(suffix, "") for suffix in ("s", "es", "ed", "ing", "ly", "able")]
_SUFFIX_REPLACEMENTS += [("ed", "e"), ("ing", "e"), ("ies", "y"), ("ied", "y")]


@cache
def _get_allowlist() -> frozenset[str]:
    return frozenset(f"{_FUNCTION_WORDS} {_TYPE_WORDS} {_SQL_WORDS} {_PRODUCT_WORDS} {_TECHNICAL_WORDS}".split())


def is_allowlisted(word: str) -> bool:
    """Return whether `word` is in the allowlist, is an inflection of an entry, or is a compound of such words.

    >>> [is_allowlisted(word) for word in ("Unsupported", "rateLimitExceeded", "line_number", "Ann")]
    [True, True, True, False]
    """
    return _has_allowlisted_stem(word.lower()) or all(
        _has_allowlisted_stem(part.lower()) for part in re.findall(_IDENTIFIER_PART, word)
    )


def _has_allowlisted_stem(word: str) -> bool:
    stems = [
        word,
        *(
            word.removesuffix(suffix) + replacement
            for suffix, replacement in _SUFFIX_REPLACEMENTS
            if word.endswith(suffix)
        ),
    ]
    stems += [stem[:-1] for stem in stems[1:] if stem[-1:] == stem[-2:-1]]  # A doubled consonant, as in "getting".
    stems += [stem[2:] for stem in stems if stem.startswith(("un", "in", "re"))]
    return word in _get_allowlist() or any(len(stem) > 2 and stem in _get_allowlist() for stem in stems)
